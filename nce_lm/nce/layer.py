"""`NceOutput`, an output layer that brings NCE to anyone's PyTorch model."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.base.names import python_names
from nce_lm.config.contradictions import refuse_contradictions
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.nce.distributions import DEFAULT_UNSHARED_SAMPLES
from nce_lm.nce.noise import NOISES, ContextFreeNoise, CorpusStatistics, Noise
from nce_lm.nce.objectives import (
    LOSS_ARGUMENT_SETTINGS,
    score_against_noise,
    score_against_vocabulary,
)
from nce_lm.text.vocabulary import smoothed_unigram

# The setting that each argument of `NceOutput` stands for, so that errors can name the argument.
_ARGUMENT_SETTINGS = LOSS_ARGUMENT_SETTINGS | {
    "gamma": "objective.gamma",
    "dim": "model.dim",
    "noise": "noise.name",
    "samples": "noise.samples",
    "shared": "noise.shared",
    "power": "noise.power",
}
# The default k for shared noise, where one matrix product makes hundreds of words cheap.
_DEFAULT_SHARED_SAMPLES = 512
# The expected length of a word's first vector. It is small, so that the layer starts near the
# unigram distribution.
_INITIAL_VECTOR_NORM = 0.1
_REDUCTIONS = ("mean", "sum", "none")


class NceOutput(nn.Module):
    """Stands in for `nn.Linear(dim, V)` followed by `cross_entropy`.

    It scores the word w as hidden · weight[w] + bias[w] + ln u(w) - gamma, where u is the unigram
    distribution. In training mode, calling it gives the chosen objective's loss. After `.eval()` it
    gives the exact cross-entropy, so that exp(loss) on held-out text is a true perplexity.

    Args:
        dim: the width of the hidden vectors.
        counts: how often each of the V words occurs, in any order. Zeros are allowed.
        objective: "ranking", "binary", "sampled-softmax", "negative" or "softmax".
        noise: The name of a distribution that needs no history, such as "unigram" or "uniform".
        samples: k. By default 512 if the noise is shared, and 25 if not.
        shared: whether one draw serves the whole batch, or each token has its own.
        power: of the counts, for "unigram" noise.
        noise_ratio: as in `nce_loss`.
        log_z_penalty: as in `nce_loss`.
        gamma: a fixed log-normaliser. By default it is learnt, where it affects the loss.
        ignore_index: the target that marks padding.
        sparse: gives every parameter sparse gradients, as `nn.Embedding` can. Without it, the
            optimizer's step still costs O(V).
    """

    gamma: Tensor
    log_unigram: Tensor

    def __init__(
        self,
        dim: int,
        counts: Tensor | ArrayLike,
        objective: str = "ranking",
        noise: str = "unigram",
        samples: int | None = None,
        *,
        shared: bool = True,
        power: float = 1.0,
        noise_ratio: float | None = None,
        log_z_penalty: float = 0.0,
        gamma: float | None = None,
        ignore_index: int = -100,
        sparse: bool = False,
    ) -> None:
        super().__init__()
        if samples is None and objective != "softmax":
            samples = _DEFAULT_SHARED_SAMPLES if shared else DEFAULT_UNSHARED_SAMPLES
        self._config = _build_config(
            objective=objective,
            noise_ratio=noise_ratio,
            log_z_penalty=log_z_penalty,
            gamma=gamma,
            dim=dim,
            noise=noise,
            samples=samples,
            shared=shared,
            power=power,
        )
        self.ignore_index = ignore_index
        self.sparse = sparse
        self._unigram = smoothed_unigram(_parse_counts(counts))
        self._noise: Noise | None = None

        vocabulary_size = len(self._unigram)
        deviation = _INITIAL_VECTOR_NORM * dim**-0.5
        self.weight = nn.Parameter(torch.empty(vocabulary_size, dim).normal_(0, deviation))
        # The bias and gamma are matrices so that they can be looked up as rows, which is what gives
        # sparse gradients.
        self.bias = nn.Parameter(torch.zeros(vocabulary_size, 1))
        if self._config.objective.learns_gamma:
            self.gamma = nn.Parameter(torch.zeros(1, 1))
        else:
            self.register_buffer("gamma", torch.full((1, 1), float(gamma or 0)))
        self.register_buffer("log_unigram", torch.tensor(np.log(self._unigram)).to(self.bias))

    def forward(
        self, hidden: Tensor, targets: Tensor, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Tensor:
        """Return the loss of `targets`, of any shape, given `hidden` as [*targets.shape, dim]."""
        if reduction not in _REDUCTIONS:
            raise ConfigError(
                f"there is no reduction {reduction!r}. {suggest_name(reduction, _REDUCTIONS)}"
            )
        losses = self._compute_losses(hidden, targets, exact=not self.training)
        if reduction == "mean":
            num_targets = (targets != self.ignore_index).sum()
            return losses.sum() / num_targets.clamp(min=1)
        if reduction == "sum":
            return losses.sum()
        return losses

    def log_prob(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return the exact log-probability of each target, and 0 for padding.

        No [tokens, V] matrix is ever held in memory.
        """
        return -self._compute_losses(hidden, targets, exact=True)

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Return the exact log-probability of every word, as [..., V]."""
        offsets = self.bias.squeeze(1) + self.log_unigram
        products = functional.linear(hidden.to(self.weight.dtype), self.weight)
        return (products.to(_at_least_fp32(offsets.dtype)) + offsets).log_softmax(-1)

    def extra_repr(self) -> str:
        vocabulary_size, dim = self.weight.shape
        noise = f"{self._config.noise.samples} {self._config.noise.name} noise words"
        return f"{dim}, {vocabulary_size}, {self._config.objective.name}, {noise}"

    def _compute_losses(self, hidden: Tensor, targets: Tensor, exact: bool) -> Tensor:
        """Return each target's cross-entropy if `exact`, or else its loss under the objective."""
        vocabulary_size, dim = self.weight.shape
        if hidden.shape != (*targets.shape, dim) or targets.is_floating_point():
            raise ConfigError(
                f"targets must be word ids, and hidden {[*targets.shape, dim]} to match them. "
                f"They are {targets.dtype}, and it is {list(hidden.shape)}."
            )
        # Padding is zeroed and not removed, so that shapes do not depend on the data.
        is_real = targets != self.ignore_index
        hidden = hidden.where(is_real.unsqueeze(-1), 0)
        targets = targets.long().where(is_real, 0)

        # Under autocast, only the products are taken in low precision. They follow `hidden`.
        device_type = "cpu" if hidden.is_meta else hidden.device.type  # "meta" has no autocast
        if torch.is_autocast_enabled(device_type):
            hidden = hidden.to(torch.get_autocast_dtype(device_type))
        else:
            hidden = hidden.to(self.weight.dtype)

        objective = self._config.objective
        with torch.autocast(device_type, enabled=False):
            if exact or objective.name == "softmax":
                penalty = 0 if exact else objective.log_z_penalty
                softmax = score_against_vocabulary(
                    hidden, targets, vocabulary_size, self._lookup, penalty
                )
            else:
                noise = self._noise_on(hidden.device)
                draws = noise(targets, previous=None, generator=None)
                softmax = score_against_noise(hidden, targets, draws, self._lookup, objective)
        assert softmax.losses is not None
        return softmax.losses.where(is_real, 0)

    def _lookup(self, words: Tensor) -> tuple[Tensor, Tensor]:
        """Return the words' vectors, and their offsets: bias[w] - gamma + ln u(w)."""
        vectors = self._gather_rows(self.weight, words)
        bias = self._gather_rows(self.bias, words)
        gamma = self._gather_rows(self.gamma, words.new_zeros(()))
        return vectors, (bias - gamma).squeeze(-1) + self.log_unigram[words]

    def _gather_rows(self, table: Tensor, ids: Tensor) -> Tensor:
        return functional.embedding(ids, table, sparse=self.sparse).to(_at_least_fp32(table.dtype))

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """Load the weights, and make the noise follow the unigram distribution among them."""
        super()._load_from_state_dict(*args, **kwargs)
        if not self.log_unigram.is_meta:
            self._unigram = self.log_unigram.cpu().double().softmax(0).numpy()
            self._noise = None

    def _noise_on(self, device: torch.device) -> Noise:
        """Return the noise, building it first if it is not yet on that device.

        Its tables cannot be buffers that move with the layer, because `.half()` would round them.
        """
        if self._noise is None or self._noise.device != device:
            config = self._config.noise
            self._noise = NOISES[config.name](CorpusStatistics(self._unigram), config, device)
        return self._noise


def _build_config(**arguments: Any) -> Config:
    """Turn the layer's arguments into settings, which are checked as a training run's are."""
    settings = {_ARGUMENT_SETTINGS[name]: value for name, value in arguments.items()}
    with python_names(**_ARGUMENT_SETTINGS):
        config = with_settings(Config(), settings)
        if not issubclass(NOISES[config.noise.name], ContextFreeNoise):
            raise ConfigError(
                f"{config.noise.name} noise needs the sequences behind the hidden vectors, which "
                "this layer does not see. Choose unigram, or draw it yourself and use nce_loss.",
                setting="noise.name",
            )
        refuse_contradictions(config)
    return config


def _parse_counts(counts: Tensor | ArrayLike) -> Doubles:
    """Return the caller's word counts as an array, or refuse them."""
    if isinstance(counts, Tensor):
        counts = counts.detach().cpu().double()
    array = np.asarray(counts)
    is_numeric_vector = array.ndim == 1 and array.dtype.kind in "iuf"
    if not (is_numeric_vector and np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise ConfigError(
            "counts must hold one number for each word, none negative and not all zero, as "
            "torch.bincount(ids, minlength=V) gives them."
        )
    return array.astype(np.float64)


def _at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)

"""An output layer for anyone's PyTorch model."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import ConfigError, suggest
from nce_lm.base.names import python_names
from nce_lm.config.kinds import refuse_contradictions
from nce_lm.config.schema import Config, updated
from nce_lm.nce.distributions import UNSHARED_SAMPLES
from nce_lm.nce.noise import NOISES, ContextFree, Noise, Statistics
from nce_lm.nce.objectives import ARGUMENTS, by_every_word, by_noise
from nce_lm.text.vocabulary import unigram_of

_KEYS = ARGUMENTS | {"gamma": "objective.gamma", "dim": "model.dim", "noise": "noise.name"}
_KEYS |= {name: f"noise.{name}" for name in ("samples", "shared", "power")}


class NceOutput(nn.Module):
    """Stands in for `nn.Linear(dim, V)` followed by `cross_entropy`.

    It scores the word w as hidden · weight[w] + bias[w] + ln u(w) - gamma, where u is the unigram
    distribution. In training mode, calling it gives the chosen objective's loss. After `.eval()` it
    gives the exact cross-entropy, so that exp(loss) on held-out text is a true perplexity.

    Args:
        dim: the width of the hidden vectors.
        counts: how often each of the V words occurs, in any order. Zeros are allowed.
        objective: "ranking", "binary", "sampled-softmax" or "softmax".
        noise: "unigram", "uniform" or "log-uniform".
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
            samples = 512 if shared else UNSHARED_SAMPLES
        values = objective, noise_ratio, log_z_penalty, gamma, dim, noise, samples, shared, power
        with python_names(**_KEYS):
            self._config = updated(Config(), dict(zip(_KEYS.values(), values, strict=True)))
            if not issubclass(NOISES[noise], ContextFree):
                raise ConfigError(
                    f"{noise} noise needs the sequences behind the hidden vectors, which this "
                    "layer does not see. Choose unigram, or draw it yourself and use nce_loss."
                )
            refuse_contradictions(self._config)
        self.ignore_index = ignore_index
        self.sparse = sparse
        self._unigram = unigram_of(_checked_counts(counts))
        self._noise: Noise | None = None
        size = len(self._unigram)
        self.weight = nn.Parameter(torch.empty(size, dim).normal_(0, 0.1 * dim**-0.5))
        # These two are matrices so that they can be looked up, with sparse gradients, as rows.
        self.bias = nn.Parameter(torch.zeros(size, 1))
        if self._config.objective.learns_gamma:
            self.gamma = nn.Parameter(torch.zeros(1, 1))
        else:
            self.register_buffer("gamma", torch.full((1, 1), float(gamma or 0)))
        self.register_buffer("log_unigram", torch.tensor(np.log(self._unigram)).to(self.bias))

    def forward(
        self, hidden: Tensor, targets: Tensor, reduction: Literal["mean", "sum", "none"] = "mean"
    ) -> Tensor:
        """The loss of `targets`, of any shape, given `hidden` of that shape and then `dim`."""
        if reduction not in (reductions := ("mean", "sum", "none")):
            raise ConfigError(
                f"there is no reduction {reduction!r}. {suggest(reduction, reductions)}"
            )
        losses = self._losses(hidden, targets, exact=not self.training)
        if reduction == "mean":
            return losses.sum() / (targets != self.ignore_index).sum().clamp(min=1)
        return losses.sum() if reduction == "sum" else losses

    def log_prob(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Exact, for each target, and 0 for padding. No tokens-by-V matrix is ever held."""
        return -self._losses(hidden, targets, exact=True)

    def log_probs(self, hidden: Tensor) -> Tensor:
        """Exact, for every word: [..., V]."""
        offsets = self.bias.squeeze(1) + self.log_unigram
        scores = functional.linear(hidden.to(self.weight.dtype), self.weight)
        return (scores.to(_at_least_fp32(offsets)) + offsets).log_softmax(-1)

    def extra_repr(self) -> str:
        objective, noise = self._config.objective, self._config.noise
        size, dim = self.weight.shape
        return f"{dim}, {size}, {objective.name}, {noise.samples} {noise.name} noise words"

    def _losses(self, hidden: Tensor, targets: Tensor, exact: bool) -> Tensor:
        size, dim = self.weight.shape
        if hidden.shape != (*targets.shape, dim) or targets.is_floating_point():
            raise ConfigError(
                f"targets must be word ids, and hidden {[*targets.shape, dim]} to match them. "
                f"They are {targets.dtype}, and it is {list(hidden.shape)}."
            )
        # Padding is zeroed and not removed, so that shapes do not depend on the data.
        real = targets != self.ignore_index
        hidden, targets = hidden.where(real.unsqueeze(-1), 0), targets.long().where(real, 0)
        objective, kind = self._config.objective, "cpu" if hidden.is_meta else hidden.device.type
        mixed = torch.is_autocast_enabled(kind)
        hidden = hidden.to(torch.get_autocast_dtype(kind) if mixed else self.weight.dtype)
        with torch.autocast(kind, enabled=False):
            if exact or objective.name == "softmax":
                penalty = 0 if exact else objective.log_z_penalty
                softmax = by_every_word(hidden, targets, size, self._lookup, penalty)
            else:
                draws = self._noise_on(hidden.device)(targets, None, None)
                softmax = by_noise(hidden, targets, draws, self._lookup, objective)
        assert softmax.losses is not None
        return softmax.losses.where(real, 0)

    def _lookup(self, words: Tensor) -> tuple[Tensor, Tensor]:
        lookups = (words, self.weight), (words, self.bias), (words.new_zeros(()), self.gamma)
        vectors, bias, gamma = (
            functional.embedding(ids, table, sparse=self.sparse).to(_at_least_fp32(table))
            for ids, table in lookups
        )
        return vectors, (bias - gamma).squeeze(-1) + self.log_unigram[words]

    def _load_from_state_dict(self, *arguments: Any, **more: Any) -> None:
        """The noise follows the unigram distribution that is loaded."""
        super()._load_from_state_dict(*arguments, **more)
        if not self.log_unigram.is_meta:
            self._unigram, self._noise = self.log_unigram.cpu().double().softmax(0).numpy(), None

    def _noise_on(self, device: torch.device) -> Noise:
        """Its tables are not buffers, because `.half()` would round them."""
        if self._noise is None or self._noise.device != device:
            config = self._config.noise
            self._noise = NOISES[config.name](Statistics(self._unigram), config, device)
        return self._noise


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _checked_counts(counts: Tensor | ArrayLike) -> Doubles:
    array = np.asarray(counts.detach().cpu().double() if isinstance(counts, Tensor) else counts)
    is_list = array.ndim == 1 and array.dtype.kind in "iuf"
    if not (is_list and np.isfinite(array).all() and (array >= 0).all() and array.any()):
        raise ConfigError(
            "counts must hold one number for each word, none negative and not all zero, as "
            "torch.bincount(ids, minlength=V) gives them."
        )
    return array.astype(np.float64)

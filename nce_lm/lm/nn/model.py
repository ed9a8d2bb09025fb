"""The language model: a softmax over a network's scores, mixed with n-gram counts by a gate."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nce_lm.base.arrays import Doubles
from nce_lm.config.schema import ModelConfig, ObjectiveConfig
from nce_lm.lm.nn.gate import Gate, GatedPrediction
from nce_lm.lm.nn.networks import NETWORKS, State
from nce_lm.lm.nn.shapes import INITIAL_BOUND
from nce_lm.lm.nn.softmax import Softmax
from nce_lm.storage.tensors import MISMATCH, Arrays


class Batch(NamedTuple):
    """Histories, as [window, sequences], and the words to be predicted after them."""

    inputs: Tensor
    starts: Tensor  # where the history is forgotten
    targets: Tensor
    features: Tensor | None = None  # what the counts say of each target, from `gate_features`
    places: Tensor | None = None  # in the flattened window, if only these have targets

    def to(self, device: torch.device) -> "Batch":
        batch = Batch._make(x if x is None else x.to(device, non_blocking=True) for x in self)
        return batch._replace(inputs=batch.inputs.long(), targets=batch.targets.long())


class Prediction(NamedTuple):
    hidden: Tensor
    state: State
    softmax: Softmax
    mixture: GatedPrediction | None  # if the model has counts

    @property
    def log_probs(self) -> Tensor:
        return (self.mixture or self.softmax).log_probs


class TorchModel(nn.Module):
    """p(w | h) = Σ_i π_i(h) · p_i(w | h), with the shares π from the gate.

    p₀ is the softmax of s(w, h) = ln u(w) + hidden(h) · vector(w) - gamma, and the other parts come
    from the counts. Without counts, p is p₀. u is the unigram distribution, so the untrained
    softmax is the unigram model, with Z = 1.
    """

    log_unigram: Tensor

    def __init__(self, config: ModelConfig, unigram: Doubles, seed: int | None) -> None:
        """With no seed, the tables are left to be loaded."""
        super().__init__()
        assert config.dim
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed or 0)
            self.words = Table(len(unigram), config.dim)
            self.untied_words = None if config.tied else Table(len(unigram), config.dim)
            self.network = NETWORKS[config.arch](config)
            self.gate = Gate(config.dim, config.ngrams) if config.ngrams else None
            for table in self.tables if seed is not None else ():
                table.weight.uniform_(-INITIAL_BOUND, INITIAL_BOUND)
        self.gamma = nn.Parameter(torch.zeros(()))
        self.register_buffer("log_unigram", torch.from_numpy(np.log(unigram)).float())

    def forward(
        self,
        batch: Batch,
        normalise: Callable[[Tensor, Tensor], Softmax],
        state: State = (),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> Prediction:
        """Of the targets. `normalise` gives p₀: by NCE in training, or else a `Normaliser`."""
        hidden, state = self.read(batch.inputs, batch.starts, state, dtype, generator)
        if batch.places is not None:
            hidden = hidden.flatten(0, 1).index_select(0, batch.places)
        softmax = normalise(hidden, batch.targets)
        if not self.gate:
            return Prediction(hidden, state, softmax, None)
        assert batch.features is not None
        mixture = self.gate.mix(hidden, batch.features, softmax.log_probs)
        return Prediction(hidden, state, softmax, mixture)

    def read(
        self,
        inputs: Tensor,
        starts: Tensor,
        state: State = (),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, State]:
        """hidden(h) after each of [window, sequences] words, and the next state."""
        # Inside a caller's own autocast, a cache would keep the first step's weights for ever.
        mixed = partial(torch.autocast, inputs.device.type, dtype, cache_enabled=False)
        with nullcontext() if dtype == torch.float32 else mixed():
            hidden, state = self.network(self.words(inputs), starts, state, generator)
        return hidden, state

    def lookup(self, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """vector(w), and ln u(w) - gamma. With no words, those of all, which take no gradient."""
        if words is None:
            return self.tables[-1].weight, self.log_unigram - self.gamma
        return self.tables[-1](words), self.log_unigram[words] - self.gamma

    @property
    def tables(self) -> list["Table"]:
        """The history's first, and the predicted word's last. If tied, they are one."""
        return [self.words, self.untied_words] if self.untied_words else [self.words]

    def load_weights(self, weights: Arrays) -> None:
        try:
            self.load_state_dict({name: torch.from_numpy(x) for name, x in weights.items()})
        except RuntimeError:
            raise ValueError(MISMATCH) from None

    def use_gamma(self, objective: ObjectiveConfig) -> None:
        """Learnt, fixed or left as it is."""
        self.gamma.requires_grad_(objective.learns_gamma)
        if objective.gamma is not None:
            self.gamma.fill_(objective.gamma)

    def parameter_count(self) -> int:
        weights = (*self.parameters(), *(table.weight for table in self.tables))
        return sum(weight.numel() for weight in weights)


class Table(nn.Module):
    """A vector for each word. Autograd sees only the rows that were looked up, never the table."""

    weight: Tensor

    def __init__(self, rows: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(rows, dim))
        self._lookups: list[tuple[Tensor, Tensor]] = []

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.weight.index_select(0, ids.flatten())
        if self.training and torch.is_grad_enabled():
            self._lookups.append((ids.flatten(), rows.requires_grad_()))
        return rows.view(*ids.shape, -1)

    def take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """The ids and the gradient of each lookup since the last call. Ids may repeat."""
        lookups, self._lookups = self._lookups, []
        return [(ids, rows.grad) for ids, rows in lookups if rows.grad is not None]

"""The softmax of the network's scores, and the ways to find its ln Z: exactly, from a fixed sample
of the vocabulary, from a fitted head, or as a constant. Training estimates it from the noise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from nce_lm.base.arrays import Floats
from nce_lm.base.workers import cached_property
from nce_lm.devices.runtime import Runtime
from nce_lm.storage.tensors import Arrays

# From words to their vectors, and the parts of their scores that need no history.
Lookup = Callable[[Tensor], tuple[Tensor, Tensor]]

# (tokens, words). On a CPU a block of scores should stay in the cache.
_CPU_BLOCK = 512, 1024
_ACCELERATOR_BLOCK = 4096, 16384


@dataclass(frozen=True)
class Softmax:
    """p₀ of some words. Its ln Z is worked out only if it is needed."""

    scores: Tensor
    find_log_z: Callable[[], Tensor]
    losses: Tensor | None = None  # in training, the objective's

    @cached_property
    def log_z(self) -> Tensor:
        with torch.no_grad():
            return self.find_log_z().detach()

    @property
    def log_probs(self) -> Tensor:
        """With no gradient: the softmax learns only through the objective."""
        return self.scores.detach() - self.log_z


class OutputTable(Protocol):
    def lookup(self, words: Tensor | None = None) -> tuple[Tensor, Tensor]: ...


class Normaliser(ABC):
    """It reads the weights when it is made, so make a new one after they change."""

    def __init__(self, model: OutputTable) -> None:
        self._lookup = model.lookup

    def __call__(self, hidden: Tensor, targets: Tensor) -> Softmax:
        scores = word_scores(hidden, targets, self._lookup)
        return Softmax(scores, partial(self.log_z, hidden, targets, scores))

    @abstractmethod
    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor: ...


class Exact(Normaliser):
    def __init__(self, model: OutputTable, runtime: Runtime) -> None:
        super().__init__(model)
        self._table, self._dtype = model.lookup(), runtime.dtype

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return log_partition(hidden, *self._table, self._dtype)


class Shortlist(Normaliser):
    """Ẑ = exp s(y) + Σ exp s(w) / π(w), over the listed words w other than the target y.

    The list is a systematic sample that holds w with probability π(w). ln Ẑ reads slightly low.
    """

    def __init__(self, model: OutputTable, weights: Floats, runtime: Runtime) -> None:
        """The weights are from `shortlist_weights`."""
        super().__init__(model)
        self.words, self.weights = runtime.tensor(np.flatnonzero(weights)), runtime.tensor(weights)
        vectors, offsets = model.lookup()
        self._table = vectors[self.words], offsets[self.words] + self.weights[self.words].log()
        self._dtype = runtime.dtype

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        log_sum = log_partition(hidden, *self._table, self._dtype)
        # A listed target is in that sum with its weight, and should be there exactly once.
        peak = torch.maximum(log_sum, target_scores)
        target = (target_scores - peak).exp()
        others = ((log_sum - peak).exp() - self.weights[targets] * target).clamp(min=0)
        return peak + (target + others).log()


class Learnt(Normaliser):
    """Z is the sum over a few made-up words, which were fitted to stand in for all the real ones.
    Like the true Z, it is never less than the target's own term.
    """

    def __init__(self, model: OutputTable, head: Arrays, runtime: Runtime) -> None:
        super().__init__(model)
        self._table = runtime.tensor(head["vectors"]), runtime.tensor(head["offsets"])

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return torch.maximum(log_partition(hidden, *self._table), target_scores)


class Constant(Normaliser):
    def __init__(self, model: OutputTable, log_z: float) -> None:
        super().__init__(model)
        self._constant = log_z

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return torch.full_like(target_scores, self._constant)


def word_scores(hidden: Tensor, words: Tensor, lookup: Lookup) -> Tensor:
    """s for each hidden vector and the word beside it."""
    vectors, offsets = lookup(words)
    return (hidden * vectors).sum(-1) + offsets


def log_partition(
    hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """ln Σ_w exp(hidden · vectors[w] + offsets[w]) for each row of `hidden`, with gradients.

    No tokens-by-vocabulary matrix ever exists. Products are taken in `dtype`, and sums in at least
    fp32.
    """
    apply: Callable[..., Tensor] = _LogPartition.apply
    return apply(hidden.to(vectors.dtype), vectors, offsets, dtype)


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype
    ) -> Tensor:
        log_z = hidden.new_full((len(hidden),), -math.inf, dtype=torch.float64)
        for tokens, _, scores in _blocks(hidden, vectors, offsets, dtype):
            peak = scores.amax(1, keepdim=True)
            total = scores.sub_(peak).exp_().sum(1)
            log_z[tokens] = log_z[tokens].logaddexp(total.log_().add_(peak.squeeze(1)).double())
        log_z = log_z.to(hidden.dtype)
        ctx.save_for_backward(hidden, vectors, offsets, log_z)
        ctx.dtype = dtype
        return log_z

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        hidden, vectors, offsets, log_z = ctx.saved_tensors
        dtype = ctx.dtype
        of_hidden, of_vectors, of_offsets = map(torch.zeros_like, (hidden, vectors, offsets))
        for tokens, words, scores in _blocks(hidden, vectors, offsets, dtype):
            weights = scores.sub_(log_z[tokens, None]).exp_().mul_(gradient[tokens, None])
            of_offsets[words] += weights.sum(0)
            weights = weights.to(dtype)
            of_hidden[tokens] += weights @ vectors[words].to(dtype)
            of_vectors[words] += weights.T @ hidden[tokens].to(dtype)
        return of_hidden, of_vectors, of_offsets, None


def _blocks(
    hidden: Tensor, vectors: Tensor, offsets: Tensor, dtype: torch.dtype
) -> Iterator[tuple[slice, slice, Tensor]]:
    height, width = _CPU_BLOCK if hidden.is_cpu else _ACCELERATOR_BLOCK
    hidden = hidden.to(dtype)
    for first_word in range(0, len(vectors), width):
        words = slice(first_word, first_word + width)
        columns = vectors[words].to(dtype).T
        for first_token in range(0, len(hidden), height):
            tokens = slice(first_token, first_token + height)
            yield tokens, words, (hidden[tokens] @ columns).to(offsets.dtype).add_(offsets[words])

"""The ways to find the softmax's ln Z outside training, from the slowest to the fastest.

These are the choices of `--log-z`. In training, ln Z is estimated from the noise instead.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from nce_lm.base.arrays import Floats
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.nce.softmax import SoftmaxOutput, log_partition, word_scores
from nce_lm.storage.tensors import Arrays


class OutputLayer(Protocol):
    """What a normaliser needs of a model. See `TorchModel.lookup`."""

    def lookup(self, words: Tensor | None = None) -> tuple[Tensor, Tensor]: ...


class Normaliser(ABC):
    """Scores targets and finds their ln Z.

    It may copy from the model's weights when it is made, so make a new one after they change.
    """

    def __init__(self, model: OutputLayer) -> None:
        self._lookup = model.lookup

    def __call__(self, hidden: Tensor, targets: Tensor) -> SoftmaxOutput:
        """Return the softmax's output for [tokens] targets, given [tokens, dim] hidden vectors."""
        scores = word_scores(hidden, targets, self._lookup)
        return SoftmaxOutput(scores, compute_log_z=partial(self.log_z, hidden, targets, scores))

    @abstractmethod
    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        """Return ln Z, or an estimate of it, for each token."""


class ExactNormaliser(Normaliser):
    """Z = Σ exp s(w), over the whole vocabulary."""

    def __init__(self, model: OutputLayer, runtime: TorchRuntime) -> None:
        super().__init__(model)
        self._vectors, self._offsets = model.lookup()
        self._dtype = runtime.dtype

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return log_partition(hidden, self._vectors, self._offsets, self._dtype)


class ShortlistNormaliser(Normaliser):
    """Ẑ = exp s(y) + Σ exp s(w) / π(w), over the listed words w other than the target y.

    The list is a fixed sample of the vocabulary, which holds w with probability π(w). Ẑ is
    unbiased, so ln Ẑ is slightly too low on average.
    """

    def __init__(self, model: OutputLayer, weights: Floats, runtime: TorchRuntime) -> None:
        """`weights` is from `shortlist_weights`: 1 / π(w) for a listed word, and otherwise 0."""
        super().__init__(model)
        self.words = runtime.to_device(np.flatnonzero(weights))
        self.weights = runtime.to_device(weights)
        vectors, offsets = model.lookup()
        self._vectors = vectors[self.words]
        self._weighted_offsets = offsets[self.words] + self.weights[self.words].log()
        self._dtype = runtime.dtype

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        log_listed_sum = log_partition(hidden, self._vectors, self._weighted_offsets, self._dtype)
        # The terms below are all divided by exp(peak), so that they cannot overflow.
        peak = torch.maximum(log_listed_sum, target_scores)
        target_term = (target_scores - peak).exp()
        listed_sum = (log_listed_sum - peak).exp()
        # A listed target is in that sum with its weight, but should count exactly once.
        other_terms = (listed_sum - self.weights[targets] * target_term).clamp(min=0)
        return peak + (target_term + other_terms).log()


class HeadNormaliser(Normaliser):
    """ln Ẑ = ln Σ_j exp(hidden · a_j + b_j), where the a_j and b_j are the model's ln Z head.

    The head is a small softmax layer, fitted so that its ln Z predicts that of the real one. Like
    the true ln Z, the result is never less than the target's own score.
    """

    def __init__(self, model: OutputLayer, head: Arrays, runtime: TorchRuntime) -> None:
        super().__init__(model)
        self._vectors = runtime.to_device(head["vectors"])
        self._offsets = runtime.to_device(head["offsets"])

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return torch.maximum(log_partition(hidden, self._vectors, self._offsets), target_scores)


class ConstantNormaliser(Normaliser):
    """Takes ln Z to be the same after every history."""

    def __init__(self, model: OutputLayer, log_z: float) -> None:
        super().__init__(model)
        self._constant = log_z

    def log_z(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return torch.full_like(target_scores, self._constant)

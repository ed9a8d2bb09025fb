"""Ways to find ln Z(h): exactly, from a fixed sample of the vocabulary, or as a constant.

Each reads the weights when it is made, so make a new one after they change.
"""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.models.language_model import LanguageModel
from nce_lm.objectives.partition import log_partition
from nce_lm.runtime.device import Runtime

# Loading the compiled kernel takes about as long as it saves on this many scores.
_SCORES_BEFORE_THE_KERNEL = 5e8


class Normaliser(Protocol):
    def __call__(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor: ...


class _LogSum:
    """ln Σ exp s, over the words of a table."""

    def __init__(self, vectors: Tensor, offsets: Tensor, runtime: Runtime) -> None:
        self._table, self._runtime = (vectors, offsets.detach()), runtime
        self._scores = 0

    def __call__(self, hidden: Tensor) -> Tensor:
        runtime = self._runtime
        self._scores += len(hidden) * len(self._table[0])
        suits_kernel = runtime.is_cpu and runtime.precision == "fp32" and len(hidden) >= 256
        if suits_kernel and self._scores > _SCORES_BEFORE_THE_KERNEL:
            from nce_lm.scoring.kernel import quick_log_partition

            if (log_sum := quick_log_partition(hidden, *self._table, runtime.threads)) is not None:
                return log_sum
        return log_partition(hidden, *self._table, runtime.dtype)


class Exact:
    def __init__(self, model: LanguageModel, runtime: Runtime) -> None:
        self.log_sum = _LogSum(*model.lookup(), runtime)

    def __call__(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return self.log_sum(hidden)


class Shortlist:
    """Ẑ = exp s(y) + Σ exp s(w) / π(w), over the listed words w other than the target y.

    The list is a systematic sample that holds w with probability π(w). ln Ẑ reads slightly low.
    """

    def __init__(
        self, model: LanguageModel, unigram: NDArray[np.float64], size: int, runtime: Runtime
    ) -> None:
        inclusion = inclusion_probabilities(unigram, size)
        listed = np.diff(np.floor(np.cumsum(inclusion) + 0.5), prepend=0) > 0
        self.words = runtime.tensor(np.flatnonzero(listed))
        self.weights = runtime.tensor(np.where(listed, 1 / inclusion, 0).astype(np.float32))
        vectors, offsets = model.lookup()
        offsets = offsets[self.words] + self.weights[self.words].log()
        self.log_sum = _LogSum(vectors[self.words], offsets, runtime)

    def __call__(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        log_sum = self.log_sum(hidden)
        # A listed target is in that sum with its weight, and should be there exactly once.
        peak = torch.maximum(log_sum, target_scores)
        target = (target_scores - peak).exp()
        others = ((log_sum - peak).exp() - self.weights[targets] * target).clamp(min=0)
        return peak + (target + others).log()


class Constant:
    def __init__(self, log_z: float) -> None:
        self.log_z = log_z

    def __call__(self, hidden: Tensor, targets: Tensor, target_scores: Tensor) -> Tensor:
        return torch.full_like(target_scores, self.log_z)


def inclusion_probabilities(unigram: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """π = min(1, c·u) with Σπ = size, for a `unigram` in falling order."""
    if size >= len(unigram):
        return np.ones_like(unigram)
    tails = np.cumsum(unigram[::-1])[::-1][:size]
    scales = (size - np.arange(size)) / tails  # c, if the words before each one are certain
    scale: float = scales[np.argmax(scales * unigram[:size] <= 1)]
    return np.minimum(1, scale * unigram)

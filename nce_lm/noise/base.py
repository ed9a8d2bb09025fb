from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Noise(ABC):
    """A distribution q over the vocabulary, positive everywhere, that draws on its device."""

    def __init__(self, probabilities: NDArray[np.float64], device: torch.device) -> None:
        self.size = len(probabilities)
        self.device = device
        self._log_probs = torch.from_numpy(np.log(probabilities)).to(device, torch.float32)

    def log_prob(self, words: Tensor) -> Tensor:
        return self._log_probs[words]

    @abstractmethod
    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        """That many independent words."""

    def _uniform(self, count: int, generator: torch.Generator | None) -> Tensor:
        """In [0, 1), in fp64: fp32 cannot tell the words of a large vocabulary apart."""
        return torch.rand(count, generator=generator, dtype=torch.float64, device=self.device)

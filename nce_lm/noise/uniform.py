import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.noise.base import ContextFree, Statistics


class Uniform(ContextFree):
    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        # torch.randint's remainder of 32 bits would favour the low ids of a large vocabulary.
        return (self._uniform(shape, generator) * self.size).long().clamp_(max=self.size - 1)

    def _probabilities(self, corpus: Statistics) -> NDArray[np.float64]:
        return np.full(self.size, 1 / self.size)

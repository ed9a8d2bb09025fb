import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise.base import Noise


class Uniform(Noise):
    def __init__(
        self, unigram: NDArray[np.float64], config: NoiseConfig, device: torch.device
    ) -> None:
        super().__init__(np.full_like(unigram, 1 / len(unigram)), device)

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        # torch.randint's remainder of 32 bits would favour the low ids of a large vocabulary.
        return (self._uniform(count, generator) * self.size).long().clamp_(max=self.size - 1)

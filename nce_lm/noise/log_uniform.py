import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise.base import Noise


class LogUniform(Noise):
    """Zipf's law by rank r, which is a word's id: ln((r + 2) / (r + 1)) / ln(V + 1)."""

    def __init__(
        self, unigram: NDArray[np.float64], config: NoiseConfig, device: torch.device
    ) -> None:
        ranks = np.arange(len(unigram))
        super().__init__(np.log1p(1 / (ranks + 1)) / math.log1p(len(unigram)), device)

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        ranks = (self._uniform(count, generator) * math.log1p(self.size)).expm1()
        return ranks.long().clamp_(max=self.size - 1)

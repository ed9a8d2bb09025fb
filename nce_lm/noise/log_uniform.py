import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise.base import ContextFree, Statistics


class LogUniform(ContextFree):
    """Zipf's law by frequency rank r: ln((r + 2) / (r + 1)) / ln(V + 1)."""

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        self._by_rank = np.argsort(-corpus.unigram, kind="stable")
        self._words = torch.from_numpy(self._by_rank).to(device)
        super().__init__(corpus, config, device)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        ranks = (self._uniform(shape, generator) * math.log1p(self.size)).expm1()
        return self._words[ranks.long().clamp_(max=self.size - 1)]

    def _probabilities(self, corpus: Statistics) -> NDArray[np.float64]:
        return np.log1p(1 / (self._by_rank.argsort() + 1)) / math.log1p(self.size)

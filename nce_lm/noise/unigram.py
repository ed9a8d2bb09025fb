import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise.base import ContextFree, Statistics


class Unigram(ContextFree):
    """Word frequencies to a power, drawn in O(1) by the alias method."""

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        table = alias_table(self.probabilities)
        self._keep, self._alias = (torch.from_numpy(column).to(device) for column in table)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        point = self._uniform(shape, generator) * self.size
        cell = point.long().clamp_(max=self.size - 1)
        return torch.where(point - cell < self._keep[cell], cell, self._alias[cell])

    def _probabilities(self, corpus: Statistics) -> NDArray[np.float64]:
        weights = corpus.unigram**self.config.power
        return weights / float(weights.sum())


def alias_table(
    probabilities: NDArray[np.float64],
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """For each of V equal cells, the share that its own word keeps, and who gets the rest.

    This is Vose's sweep without the loop. Lay the light words' deficits end to end, and likewise
    the heavy words' surpluses: a heavy word fills each deficit that starts within its surplus, and
    what it overpays is made up by the next heavy word.
    """
    keep = probabilities * len(probabilities)
    alias = np.arange(len(keep))
    light, heavy = np.flatnonzero(keep < 1), np.flatnonzero(keep >= 1)
    if len(light) and len(heavy):
        deficits = np.concatenate([[0], np.cumsum(1 - keep[light])])
        surpluses = np.cumsum(keep[heavy] - 1)
        alias[light] = heavy[
            surpluses.searchsorted(deficits[:-1], "right").clip(max=len(heavy) - 1)
        ]
        paid = deficits[deficits.searchsorted(surpluses).clip(max=len(light))]
        keep[heavy] = 1 - (paid - surpluses)
        alias[heavy[:-1]] = heavy[1:]
    return keep, alias

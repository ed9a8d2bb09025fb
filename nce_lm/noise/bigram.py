import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise.base import Draws, Noise, Statistics
from nce_lm.noise.unigram import Unigram

# The rest is unigram noise, which a word that never followed this one needs to be learnt about.
BIGRAM_SHARE = 0.5
# Any positive q is correct, so a long corpus is only sampled, in this many blocks of this size.
_BLOCKS, _BLOCK_TOKENS = 256, 1 << 16


class Bigram(Noise):
    """q(w | v) = share · (c(v, w) - 1) / c(v) + rest(v) · u(w), for the previous word v.

    The discount drops the pairs seen once: they are most of the table, and say little of new text.
    """

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        assert corpus.ids is not None
        self._unigram = Unigram(corpus, config, device)
        pairs, counts = _count_pairs(corpus.ids, self.size)
        totals = np.bincount(pairs // self.size, counts, self.size)
        pairs, counts = pairs[counts > 1], counts[counts > 1] - 1
        masses = BIGRAM_SHARE * counts / totals[pairs // self.size]
        shares = np.bincount(pairs // self.size, masses, self.size).astype(np.float64)
        # All the pairs' masses lie end to end. A last pair that matches nothing ends every search.
        tables = (
            np.append(pairs, self.size**2),
            np.append(masses, 0).astype(np.float32),
            np.append(masses.cumsum(), np.inf),
            shares,
            shares.cumsum() - shares,
        )
        self._pairs, self._masses, self._ends, self._shares, self._firsts = (
            torch.from_numpy(table).to(device) for table in tables
        )

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        assert previous is not None and self.config.samples
        shape, before = (*targets.shape, self.config.samples), previous.unsqueeze(-1)
        point = self._uniform(shape, generator)
        pairs = self._pairs[
            torch.searchsorted(self._ends, self._firsts[before] + point, right=True)
        ]
        words = torch.where(
            point < self._shares[before], pairs % self.size, self._unigram.draw(shape, generator)
        )
        return Draws(words, self.log_q(words, before), self.log_q(targets, previous))

    def log_q(self, words: Tensor, previous: Tensor) -> Tensor:
        pairs = previous * self.size + words
        places = torch.searchsorted(self._pairs, pairs)
        masses = self._masses[places] * (self._pairs[places] == pairs)
        rest = (1 - self._shares[previous]).float()
        return masses.add_(rest * self._unigram.log_q[words].exp()).log_()


def _count_pairs(ids: NDArray[np.int32], size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each distinct pair as first · size + second, in order, and its count."""
    stride = max(_BLOCK_TOKENS, -(-len(ids) // _BLOCKS))
    blocks = (ids[start : start + _BLOCK_TOKENS + 1] for start in range(0, len(ids), stride))
    pairs = np.concatenate([block[:-1].astype(np.int64) * size + block[1:] for block in blocks])
    return np.unique(pairs, return_counts=True)

"""Distributions that can draw words and give their own log-probabilities."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nce_lm.config.schema import NoiseConfig

UNSHARED_SAMPLES = 25  # k by default, where each token has noise of its own

# Merged noise is padded to a multiple of this, because oneDNN builds a kernel for each shape.
_COLUMN_MULTIPLE = 16
# The rest is unigram noise, which a word that never followed this one needs to be learnt about.
BIGRAM_SHARE = 0.5


@dataclass(frozen=True)
class Statistics:
    """What noise may know of the corpus."""

    unigram: NDArray[np.float64]
    # For bigram noise: each distinct pair as first · V + second, rising, and its count.
    pairs: tuple[NDArray[np.int64], NDArray[np.int64]] | None = None


class Draws(NamedTuple):
    """The noise for a batch of targets."""

    words: Tensor  # [columns] if the targets share them, or else [*targets.shape, columns]
    log_q: Tensor  # of the words
    target_log_q: Tensor
    counts: Tensor | None = None  # how many draws each column stands for, if not one


class Noise(ABC):
    """A distribution q over the vocabulary, positive everywhere, that draws on its device."""

    is_shared: ClassVar[bool] = True  # by a batch's tokens, unless the settings say otherwise

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        self.size = len(corpus.unigram)
        self.config = config
        self.device = device
        # Merging repeated words saves work, but its shapes would make an accelerator wait.
        self.merges = device.type == "cpu"

    @abstractmethod
    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        """`previous` is the word before each target. In training both are [window, sequences]."""

    def _uniform(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """In [0, 1), in fp64: fp32 cannot tell the words of a large vocabulary apart."""
        return torch.rand(shape, generator=generator, dtype=torch.float64, device=self.device)


class ContextFree(Noise):
    """The same q after every history, so a batch can share its draws."""

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        self.probabilities = self._probabilities(corpus)
        self.log_probabilities = np.log(self.probabilities)
        self.log_q = torch.from_numpy(self.log_probabilities).to(device, torch.float32)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        assert self.config.samples
        each = () if self.config.shared else targets.shape
        words, counts = self.draw((*each, self.config.samples), generator), None
        if self.config.shared and self.merges:
            words, counts = _padded(*words.unique(return_counts=True))
        return Draws(words, self.log_q[words], self.log_q[targets], counts)

    @abstractmethod
    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Independent words, on the device. It runs at every step, so it may index a table of V
        entries that `__init__` has put there, but must not go over one.
        """

    @abstractmethod
    def _probabilities(self, corpus: Statistics) -> NDArray[np.float64]: ...


class Unigram(ContextFree):
    """Word frequencies to a power, drawn in O(1) by the alias method."""

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        keep, alias = alias_table(self.probabilities)
        table = keep + np.arange(self.size), alias
        self._kept_to, self._alias = (torch.from_numpy(column).to(device) for column in table)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        point = self._uniform(shape, generator) * self.size
        cell = point.long()  # never the size: a product with less than 1 cannot round up to it
        return torch.where(point < self._kept_to[cell], cell, self._alias[cell])

    def _probabilities(self, corpus: Statistics) -> NDArray[np.float64]:
        weights = corpus.unigram**self.config.power
        return weights / float(weights.sum())


class Uniform(ContextFree):
    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        # torch.randint's remainder of 32 bits would favour the low ids of a large vocabulary.
        return (self._uniform(shape, generator) * self.size).long().clamp_(max=self.size - 1)

    def _probabilities(self, corpus: Statistics) -> NDArray[np.float64]:
        return np.full(self.size, 1 / self.size)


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


class Bigram(Noise):
    """q(w | v) = share · (c(v, w) - 1) / c(v) + rest(v) · u(w), for the previous word v.

    The discount drops the pairs seen once: they are most of the table, and say little of new text.
    """

    is_shared = False

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        assert corpus.pairs is not None
        self._unigram = Unigram(corpus, config, device)
        pairs, counts = corpus.pairs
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


class InBatch(Noise):
    """The targets of the other sequences: unigram samples that cost no more rows.

    A token's own sequence is left out, or the model would learn not to repeat itself. It is left
    out by position: leaving out by word would change q.
    """

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        self._log_q = torch.from_numpy(corpus.unigram).log().to(device, torch.float32)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        if self.merges:
            words, columns = targets.unique(return_inverse=True)
        else:
            words = targets.flatten()
            columns = torch.arange(len(words), device=self.device).view_as(targets)
        own = torch.zeros(targets.shape[1], len(words), device=self.device)
        own.scatter_add_(1, columns.T, torch.ones(columns.T.shape, device=self.device))
        words, counts = _padded(words, own.sum(0) - own)
        return Draws(words, self._log_q[words], self._log_q[targets], counts)


NOISES: dict[str, type[Noise]] = {
    "unigram": Unigram,
    "uniform": Uniform,
    "log-uniform": LogUniform,
    "bigram": Bigram,
    "batch": InBatch,
}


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


def _padded(words: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Merged words and their counts. The padding repeats a word, with a count of zero."""
    padding = -len(words) % _COLUMN_MULTIPLE
    words = torch.cat([words, words[:1].expand(padding)])
    return words, functional.pad(counts.float(), (0, padding))

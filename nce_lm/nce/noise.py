"""Distributions that can draw words and give their own log-probabilities."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nce_lm.base.arrays import Doubles, Integers
from nce_lm.config.schema import NoiseConfig
from nce_lm.nce.distributions import DISTRIBUTIONS, alias_table

# Merged noise is padded to a multiple of this, because oneDNN builds a kernel for each shape.
_COLUMN_MULTIPLE = 16
# The rest is unigram noise, which a word that never followed this one needs to be learnt about.
BIGRAM_SHARE = 0.5


@dataclass(frozen=True)
class Statistics:
    """What noise may know of the corpus."""

    unigram: Doubles
    # For bigram noise: each distinct pair as first · V + second, rising, and its count.
    pairs: tuple[Integers, Integers] | None = None


class Draws(NamedTuple):
    """The noise for a batch of targets."""

    words: Tensor  # [columns] if the targets share them, or else [*targets.shape, columns]
    log_q: Tensor  # of the words
    target_log_q: Tensor
    counts: Tensor | None = None  # how many draws each column stands for, if not one


class Noise(ABC):
    """A distribution q over the vocabulary, positive everywhere, that draws on its device."""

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
        self.probabilities = DISTRIBUTIONS[config.name](corpus.unigram, config.power)
        self.log_q = torch.from_numpy(np.log(self.probabilities)).to(device, torch.float32)
        keep, alias = alias_table(self.probabilities)
        table = keep + np.arange(self.size), alias
        self._kept_to, self._alias = (torch.from_numpy(column).to(device) for column in table)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        assert self.config.samples
        each = () if self.config.shared else targets.shape
        words, counts = self.draw((*each, self.config.samples), generator), None
        if self.config.shared and self.merges:
            words, counts = _padded(*words.unique(return_counts=True))
        return Draws(words, self.log_q[words], self.log_q[targets], counts)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Independent words, each in O(1) by the alias method."""
        point = self._uniform(shape, generator) * self.size
        cell = point.long()  # never the size: a product with less than 1 cannot round up to it
        return torch.where(point < self._kept_to[cell], cell, self._alias[cell])


class Bigram(Noise):
    """q(w | v) = share · (c(v, w) - 1) / c(v) + rest(v) · u(w), for the previous word v.

    The discount drops the pairs seen once: they are most of the table, and say little of new text.
    """

    def __init__(self, corpus: Statistics, config: NoiseConfig, device: torch.device) -> None:
        super().__init__(corpus, config, device)
        assert corpus.pairs is not None
        self._unigram = ContextFree(corpus, replace(config, name="unigram"), device)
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
    **dict.fromkeys(DISTRIBUTIONS, ContextFree),
    "bigram": Bigram,
    "batch": InBatch,
}


def _padded(words: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Merged words and their counts. The padding repeats a word, with a count of zero."""
    padding = -len(words) % _COLUMN_MULTIPLE
    words = torch.cat([words, words[:1].expand(padding)])
    return words, functional.pad(counts.float(), (0, padding))

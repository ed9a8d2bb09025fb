"""Draws noise words for a batch of targets, together with their log-probabilities under q.

A distribution that ignores the history is just a function in `distributions.py`, and
`ContextFreeNoise` draws from it. To add any other kind, subclass `Noise`, list the class in
`NOISES`, and add its name to `NoiseConfig.name` in `config/schema.py`. torch will then train
with it, and not the core.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nce_lm.base.arrays import Doubles
from nce_lm.config.schema import NoiseConfig
from nce_lm.nce.alias import alias_table
from nce_lm.nce.bigrams import BigramCounts, compute_bigram_masses
from nce_lm.nce.distributions import DISTRIBUTIONS

# Merged noise is padded to a multiple of this, because oneDNN builds a kernel for each shape.
_COLUMN_MULTIPLE = 16


@dataclass(frozen=True)
class CorpusStatistics:
    """What a noise distribution may know of the corpus."""

    unigram: Doubles  # u(w) for each of the V words
    bigram_counts: BigramCounts | None = None  # only for bigram noise


class Draws(NamedTuple):
    """The noise for a batch of targets.

    Each noise word is a *column*. A word that was drawn several times may be merged into one
    column, so there may be fewer than k columns.
    """

    words: Tensor  # [columns] if all targets share the noise, or else [*targets.shape, columns]
    log_q: Tensor  # ln q of `words`, in the same shape
    target_log_q: Tensor  # ln q of the targets
    # How many draws each column stands for, as [..., columns]. None means one each.
    counts: Tensor | None = None


class Noise(ABC):
    """A distribution q, positive for every word, that draws its samples on a device.

    A call happens in every training step, so it must not do work in proportion to V.
    """

    def __init__(
        self, statistics: CorpusStatistics, config: NoiseConfig, device: torch.device
    ) -> None:
        self.vocabulary_size = len(statistics.unigram)
        self.config = config
        self.device = device
        # Whether a word that is drawn several times becomes one column. That saves work, but shapes
        # then depend on the data, and reading them back would stall an accelerator.
        self.merges_repeats = device.type == "cpu"

    @abstractmethod
    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        """Draw the noise for the targets.

        `previous` has the word before each target. In training, both are [window, sequences].
        """

    def _random_points(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Return uniform numbers in [0, 1), in fp64: fp32 is too coarse for a large vocabulary."""
        return torch.rand(shape, generator=generator, dtype=torch.float64, device=self.device)


class ContextFreeNoise(Noise):
    """One of the `DISTRIBUTIONS`. q is the same after any history, so a batch can share draws."""

    def __init__(
        self, statistics: CorpusStatistics, config: NoiseConfig, device: torch.device
    ) -> None:
        super().__init__(statistics, config, device)
        self.probabilities = DISTRIBUTIONS[config.name](statistics.unigram, config.power)
        self.log_q = torch.from_numpy(np.log(self.probabilities)).to(device, torch.float32)
        # Cell w of the alias table is the interval [w, w + 1). A point in it gives the word w if it
        # is below the cell's threshold, and otherwise the cell's alias.
        keep_probs, aliases = alias_table(self.probabilities)
        self._thresholds = torch.from_numpy(keep_probs + np.arange(self.vocabulary_size)).to(device)
        self._aliases = torch.from_numpy(aliases).to(device)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        assert self.config.samples
        batch_shape = () if self.config.shared else targets.shape
        words = self.draw((*batch_shape, self.config.samples), generator)
        counts = None
        if self.config.shared and self.merges_repeats:
            words, counts = words.unique(return_counts=True)
            words, counts = _pad_columns(words, counts)
        return Draws(words, self.log_q[words], self.log_q[targets], counts)

    def draw(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """Return independent samples from q, each in constant time by the alias method."""
        points = self._random_points(shape, generator) * self.vocabulary_size
        cells = points.long()  # never V: the product of V and a number below 1 cannot round up to V
        return torch.where(points < self._thresholds[cells], cells, self._aliases[cells])


class BigramNoise(Noise):
    """Noise that depends on the previous word. `bigrams.py` defines it."""

    def __init__(
        self, statistics: CorpusStatistics, config: NoiseConfig, device: torch.device
    ) -> None:
        super().__init__(statistics, config, device)
        assert statistics.bigram_counts is not None
        self._unigram_noise = ContextFreeNoise(statistics, replace(config, name="unigram"), device)

        keys, masses_before, first_bigrams = compute_bigram_masses(
            statistics.bigram_counts, self.vocabulary_size
        )
        # For each bigram. A last bigram that matches nothing keeps every search within bounds.
        masses = np.diff(masses_before)
        self._keys = torch.from_numpy(np.append(keys, self.vocabulary_size**2)).to(device)
        self._masses = torch.from_numpy(np.append(masses, 0).astype(np.float32)).to(device)
        self._mass_ends = torch.from_numpy(np.append(masses_before[1:], np.inf)).to(device)
        # For each previous word: the length of its bigrams' span on the line, and its start.
        context_bounds = masses_before[first_bigrams]
        self._context_masses = torch.from_numpy(np.diff(context_bounds)).to(device)
        self._context_starts = torch.from_numpy(context_bounds[:-1]).to(device)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        assert previous is not None and self.config.samples
        shape = (*targets.shape, self.config.samples)
        contexts = previous.unsqueeze(-1)
        # A point within the context's span picks a bigram. Any other means unigram noise.
        points = self._random_points(shape, generator)
        is_bigram = points < self._context_masses[contexts]
        points_on_line = self._context_starts[contexts] + points
        bigram_indices = torch.searchsorted(self._mass_ends, points_on_line, right=True)
        bigram_words = self._keys[bigram_indices] % self.vocabulary_size
        words = torch.where(is_bigram, bigram_words, self._unigram_noise.draw(shape, generator))
        return Draws(words, self.log_q(words, contexts), self.log_q(targets, previous))

    def log_q(self, words: Tensor, previous: Tensor) -> Tensor:
        """Return ln q(words | previous). The two arguments broadcast against each other."""
        keys = previous * self.vocabulary_size + words
        indices = torch.searchsorted(self._keys, keys)
        is_listed = self._keys[indices] == keys
        bigram_masses = self._masses[indices].where(is_listed, 0)
        unigram_weights = (1 - self._context_masses[previous]).float()
        unigram_probs = self._unigram_noise.log_q[words].exp()
        return bigram_masses.add_(unigram_weights * unigram_probs).log_()


class InBatchNoise(Noise):
    """Uses the targets of the batch's other sequences as noise.

    They are samples from the unigram distribution, and the step touches their rows in any case.
    A token's own sequence is left out, or the model would learn not to repeat itself. It is left
    out by position, because leaving out every copy of its words would change q.
    """

    def __init__(
        self, statistics: CorpusStatistics, config: NoiseConfig, device: torch.device
    ) -> None:
        super().__init__(statistics, config, device)
        self._log_q = torch.from_numpy(statistics.unigram).log().to(device, torch.float32)

    def __call__(
        self, targets: Tensor, previous: Tensor | None, generator: torch.Generator | None
    ) -> Draws:
        """Return shared columns, with a row of counts for each sequence: [sequences, columns]."""
        if self.merges_repeats:
            words, target_columns = targets.unique(return_inverse=True)
        else:
            words = targets.flatten()
            target_columns = torch.arange(len(words), device=self.device).view_as(targets)

        num_sequences = targets.shape[1]
        columns_by_sequence = target_columns.T
        ones = torch.ones(columns_by_sequence.shape, device=self.device)
        counts_in_sequence = torch.zeros(num_sequences, len(words), device=self.device)
        counts_in_sequence.scatter_add_(1, columns_by_sequence, ones)
        counts_in_other_sequences = counts_in_sequence.sum(0) - counts_in_sequence

        words, counts = _pad_columns(words, counts_in_other_sequences)
        return Draws(words, self._log_q[words], self._log_q[targets], counts)


# The keys are the values of the setting `noise.name`.
NOISES: dict[str, type[Noise]] = {
    **dict.fromkeys(DISTRIBUTIONS, ContextFreeNoise),
    "bigram": BigramNoise,
    "batch": InBatchNoise,
}


def _pad_columns(words: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Pad to a multiple of `_COLUMN_MULTIPLE` by repeating the first word with a count of zero."""
    padding = -len(words) % _COLUMN_MULTIPLE
    words = torch.cat([words, words[:1].expand(padding)])
    return words, functional.pad(counts.float(), (0, padding))

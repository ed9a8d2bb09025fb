"""Interpolated modified Kneser-Ney (Chen and Goodman), from counts that may be pruned or very few.

    p(w | h) = (a(h, w) - D(a(h, w))) / Σ_x a(h, x)  +  leftover(h) · p(w | h')

h' is h without its first word. a is the *adjusted* count: the plain count for the longest n-grams,
and for shorter ones the number of distinct words that came before them. The discount D depends on
the level, and on whether a is 1, 2 or more.

This file computes the first term and leftover(h). `blending.py` puts them together.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Doubles
from nce_lm.lm.ngrams.indexing import NgramIndex, NgramWords
from nce_lm.lm.ngrams.trie import Trie

# The discounts of counts of 1, 2 and more, where they cannot be estimated. KenLM has the same.
_FALLBACK_DISCOUNTS = 0.5, 1.0, 1.5
# A lower estimate would leave almost nothing for unseen words, and is not believed. The value was
# chosen by judgement.
_MIN_DISCOUNT = 0.05


class DiscountedLevel(NamedTuple):
    """One level of the model: p(w | h) = probabilities(h, w) + leftover(h) · p(w | h')."""

    probabilities: Doubles  # for each n-gram of the level
    leftover: Doubles  # for each n-gram of the level before. Level 0 has just the empty context


@dataclass(frozen=True)
class IndexedCounts:
    """The counts of the n-grams in an index."""

    index: NgramIndex
    counts: list[Doubles]  # for each level. An n-gram that was never counted has 0

    @classmethod
    def from_trie(cls, trie: Trie, order: int) -> Self:
        """Read the n-grams of up to `order` words from a trie."""
        sizes = trie.level_sizes[:order]
        contexts = [np.empty(size, np.int32) for size in sizes]
        words = [np.empty(size, np.int32) for size in sizes]
        counts = [np.empty(size) for size in sizes]
        num_read = [0] * order
        for chunk in trie.iterate(order):
            levels = chunk.lengths - 1
            # In dictionary order, an n-gram's context is the latest n-gram of the level before.
            # This has the index of that one at each position in the chunk.
            latest_indices = np.zeros(len(levels), np.int64)
            for level in range(order):
                is_in_level = levels == level
                positions = np.flatnonzero(is_in_level)
                indices = slice(num_read[level], num_read[level] + len(positions))
                contexts[level][indices] = latest_indices[positions]
                words[level][indices] = chunk.words[level][positions]
                counts[level][indices] = chunk.counts[positions]
                latest_indices = is_in_level.cumsum() + (num_read[level] - 1)
                num_read[level] = indices.stop

        index = NgramIndex.of_words(trie.vocabulary_size, trie.end_id)
        for level in range(1, order):
            index = index.with_level(contexts[level], words[level])

        # Pruning may have kept an n-gram and dropped its suffix.
        complete = index.with_all_suffixes()
        if complete is not index:
            counts = [
                _align(complete, index.ngram_words(level), level_counts)
                for level, level_counts in enumerate(counts)
            ]
        return cls(complete, counts)

    def discounted(self, level: int) -> DiscountedLevel:
        """Return a level's discounted probabilities, and what each context has left over."""
        index = self.index
        adjusted = self.adjusted_counts(level)
        discounts = _estimate_discounts(adjusted)
        discounted = adjusted - discounts[_clip_counts(adjusted, len(discounts) - 1)]
        if level == 0:
            total = adjusted.sum()
            return DiscountedLevel(discounted / total, np.array([1 - discounted.sum() / total]))

        # A context's count still includes its pruned n-grams. Their mass joins the leftover.
        pruned = (self.counts[level - 1] - index.sum_by_context(level, self.counts[level])).clip(
            min=0
        )
        totals = (index.sum_by_context(level, adjusted) + pruned).clip(min=1)
        discounted /= totals[index.context_indices[level]]
        return DiscountedLevel(discounted, 1 - index.sum_by_context(level, discounted))

    def adjusted_counts(self, level: int) -> Doubles:
        """Return how many distinct words came before each n-gram. The last level has plain counts.

        At the start of a line, or after pruning, no longer n-gram says which word came before. Each
        such occurrence counts as one more distinct word.
        """
        counts = self.counts[level]
        if level == self.index.order - 1:
            return counts
        longer_counts = self.counts[level + 1]
        num_predecessors = self.index.sum_by_suffix(level + 1, longer_counts > 0)
        count_with_predecessor = self.index.sum_by_suffix(level + 1, longer_counts)
        adjusted: Doubles = num_predecessors + (counts - count_with_predecessor).clip(min=0)
        return adjusted


def _estimate_discounts(counts: Doubles) -> Doubles:
    """Return the discounts of counts of 0, 1, 2, and 3 or more.

    With n_k for the number of n-grams that have the count k, Chen and Goodman's estimate is

        D_k = k - (k + 1) · n_1 / (n_1 + 2 · n_2) · n_(k+1) / n_k

    A corpus that is too small or too odd for that gets `_FALLBACK_DISCOUNTS`.
    """
    # Only n_1 to n_4 are needed, so all higher counts share one bin.
    n = np.bincount(_clip_counts(counts, 5), minlength=6).astype(float)
    k = np.arange(1, 4)
    with np.errstate(all="ignore"):
        estimates = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]
    are_plausible = ((estimates >= _MIN_DISCOUNT) & (estimates < k)).all()
    return np.append(0, estimates if are_plausible else _FALLBACK_DISCOUNTS)


def _clip_counts(counts: Doubles, highest: int) -> NDArray[np.uint8]:
    return counts.clip(max=highest).astype(np.uint8)


def _align(index: NgramIndex, ngram_words: NgramWords, values: NDArray[np.number]) -> Doubles:
    """Return the n-grams' values in the order of their level in the index, with 0 for the rest."""
    level = len(ngram_words) - 1
    aligned = np.zeros(index.level_sizes[level])
    aligned[index.find(ngram_words)] = values
    return aligned

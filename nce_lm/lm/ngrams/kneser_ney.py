"""Modified Kneser-Ney (Chen and Goodman), from counts that may be pruned or very few."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Doubles
from nce_lm.lm.ngrams.backoff import Listing, Rows
from nce_lm.lm.ngrams.counts import Ngrams
from nce_lm.lm.ngrams.trie import Trie

_USUAL_DISCOUNTS = 0.5, 1.0, 1.5  # of counts of 1, 2 and more
_LEAST_DISCOUNT = 0.05


class Discounted(NamedTuple):
    """p(w | h) = own(h, w) + spare(h) · p(w | h without its first word)"""

    own: Doubles
    spare: Doubles


@dataclass(frozen=True)
class Tallies:
    listing: Listing
    counts: list[Doubles]  # of each n-gram, or 0

    @classmethod
    def of(cls, counts: Trie, order: int) -> "Tallies":
        levels: list[list[Ngrams]] = [[] for _ in range(order)]
        for some in counts.listed(order):
            for length, level in enumerate(levels, 1):
                level.append(Ngrams(some.words[:length], some.counts).only(some.lengths == length))
        ngrams = [*map(Ngrams.joined, levels)]
        listing = Listing.of(counts.size, counts.end_id, [[x.words] for x in ngrams[1:]])
        return cls(listing, [_placed(listing, *x) for x in ngrams])

    def within(self, listing: Listing) -> "Tallies":
        """Of a listing that has more n-grams."""
        rows = map(self.listing.rows, range(listing.order))
        return Tallies(listing, [_placed(listing, *x) for x in zip(rows, self.counts, strict=True)])

    def discounted(self, level: int) -> Discounted:
        listing, counts = self.listing, self.adjusted(level)
        own = counts - _discounts(counts)[counts.clip(max=3).astype(int)]
        if not level:
            return Discounted(own / counts.sum(), np.array([1 - own.sum() / counts.sum()]))
        pruned = (self.counts[level - 1] - listing.sums(level, self.counts[level])).clip(min=0)
        totals = (listing.sums(level, counts) + pruned).clip(min=1)
        own /= totals[listing.contexts(level)]
        return Discounted(own, 1 - listing.sums(level, own))

    def adjusted(self, level: int) -> Doubles:
        """How many words each n-gram has followed. Where that was not counted, as at the start of
        a line or after pruning, each time counts as a new word.
        """
        counts = self.counts[level]
        if level + 1 == self.listing.order:
            return counts
        longer, suffixes = self.counts[level + 1], self.listing.suffixes[level + 1]
        kinds, times = (np.bincount(suffixes, x, len(counts)) for x in (longer > 0, longer))
        adjusted: Doubles = kinds + (counts - times).clip(min=0)
        return adjusted


def _discounts(counts: Doubles) -> Doubles:
    """For counts of 0 to 3. Where a corpus is too small or too odd for the estimate, the usual."""
    n = np.bincount(counts.clip(max=5).astype(int), minlength=6)[1:5].astype(float)
    ranks = np.arange(1, 4)
    with np.errstate(all="ignore"):
        estimates = ranks - (ranks + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:3]
    is_sound = ((estimates >= _LEAST_DISCOUNT) & (estimates < ranks)).all()
    return np.append(0, estimates if is_sound else _USUAL_DISCOUNTS)


def _placed(listing: Listing, rows: Rows, values: NDArray[np.number]) -> Doubles:
    placed = np.zeros(len(listing.keys[len(rows) - 1]))
    placed[listing.find(rows)] = values
    return placed

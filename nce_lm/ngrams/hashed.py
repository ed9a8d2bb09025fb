"""The counts of format 4, which older runs keep.

An n-gram is one number: its length, a hash of its context, and its last word. So the words that
follow a context lie side by side. Contexts whose hashes collide share their counts.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.counting import combined
from nce_lm.ngrams.counts import NONE, Counts, Matches, Ngrams, Numbers
from nce_lm.storage.tensors import Arrays

_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_LENGTH_SHIFT = 60
_LISTED_AT_ONCE = 1 << 18  # tokens, as far as whole first words allow


class Hashed(Counts):
    def __init__(self, arrays: Arrays, order: int, size: int, end_id: int) -> None:
        self.order, self.size, self.end_id = order, size, end_id
        self.floors = np.ones(order + 1, np.int64)
        self._keys, self._sums = arrays["keys"], arrays["sums"]
        self.ngrams = len(self._keys) - 1
        self._word_mask = (1 << size.bit_length()) - 1

    def look_up(self, ids: NDArray[np.int32]) -> Matches:
        text = np.pad(ids, (self.order - 1, 0), constant_values=self.end_id)
        before = np.array([text[self.order - 1 - back : -back] for back in range(1, self.order)])
        contexts = self._context_keys(before)
        wanted = np.array(
            [contexts, contexts + ids, contexts + ids + 1, contexts + self._word_mask]
        )
        first, at, after, last = self._keys.searchsorted(wanted)
        times = (self._sums[after] - self._sums[at]).astype(np.int64)
        total = (self._sums[last] - self._sums[first]).astype(np.int64)
        # These n-grams were counted at their last word's place, as a bigram is today.
        pruned, length = np.zeros_like(times), np.ones_like(times)
        numbers = np.where(total, first, len(self._keys) - 1), np.where(times, at, NONE)
        return Matches(times, total, last - first, pruned, length, *numbers)

    def followers(self, context: int) -> tuple[Numbers, Numbers]:
        last = self._keys.searchsorted(self._keys[context] | self._word_mask)
        return self._keys[context:last] & self._word_mask, np.diff(self._sums[context : last + 1])

    def listed(self, order: int | None = None) -> Iterator[Ngrams]:
        """A hash cannot be turned back into words, but an n-gram is the context of longer ones."""
        order = order or self.order
        roots = np.arange(self.size, dtype=np.int32)[None]
        first, last = self._spans(roots)
        totals = (self._sums[last] - self._sums[first]).astype(np.int64)
        cuts = np.flatnonzero(np.diff(totals.cumsum() // _LISTED_AT_ONCE)) + 1
        for words, counts in zip(np.split(roots, cuts, 1), np.split(totals, cuts), strict=True):
            levels = [Ngrams(words, counts)]
            while len(words) < order:
                first, last = self._spans(words)
                kinds = (last - first) * ((words[-1] != self.end_id) | (len(words) == 1))
                places = (last - kinds.cumsum()).repeat(kinds) + np.arange(kinds.sum())
                following = (self._keys[places] & self._word_mask).astype(np.int32)
                words = np.vstack([words.repeat(kinds, 1), following])
                counts = (self._sums[places + 1] - self._sums[places]).astype(np.int64)
                levels.append(Ngrams(words, counts))
            padded = (
                Ngrams(np.pad(x, ((0, order - len(x)), (0, 0)), constant_values=NONE), counts)
                for x, counts in levels
            )
            yield combined(list(padded), adds=True)

    def _spans(self, contexts: NDArray[np.int32]) -> Numbers:
        keys = self._context_keys(contexts[::-1])[-1]
        return self._keys.searchsorted(np.array([keys, keys + self._word_mask]))

    def _context_keys(self, before: NDArray[np.int32]) -> Numbers:
        """The lowest key of each context, from the shortest, given the latest words first."""
        keys = np.empty(before.shape, np.int64)
        hashed, in_line = np.zeros(before.shape[1], np.int64), np.ones(before.shape[1], bool)
        for index, words in enumerate(before):
            hashed = (hashed + (words + 1) * in_line) * _MULTIPLIER
            hashed = (hashed ^ hashed >> 32) * _MULTIPLIER
            keys[index] = (
                hashed & (1 << _LENGTH_SHIFT) - 1 - self._word_mask | index << _LENGTH_SHIFT
            )
            in_line &= words != self.end_id
        return keys

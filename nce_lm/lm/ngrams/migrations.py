"""Turns the counts of format 4 into today's.

There an n-gram is one number: its length, a hash of its context, and its last word. A hash cannot
be turned back into words, but an n-gram is the context of longer ones.
"""

from collections.abc import Iterator

import numpy as np

from nce_lm.base.arrays import Ids, Integers
from nce_lm.lm.ngrams.counting import combined
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.trie import Trie, build_trie

_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_LENGTH_SHIFT = 60
_LISTED_AT_ONCE = 1 << 18  # tokens, as far as whole first words allow


def trie_of(keys: Integers, sums: Integers, order: int, size: int, end_id: int) -> Trie:
    word_mask = (1 << size.bit_length()) - 1

    def spans(contexts: Ids) -> Integers:
        """Of the words that follow each, among the keys."""
        hashed, in_line = np.zeros(contexts.shape[1], np.int64), np.ones(contexts.shape[1], bool)
        for words in contexts[::-1]:
            hashed = (hashed + (words + 1) * in_line) * _MULTIPLIER
            hashed = (hashed ^ hashed >> 32) * _MULTIPLIER
            in_line &= words != end_id
        lowest = hashed & (1 << _LENGTH_SHIFT) - 1 - word_mask | len(contexts) - 1 << _LENGTH_SHIFT
        return keys.searchsorted(np.array([lowest, lowest + word_mask]))

    def listed() -> Iterator[Ngrams]:
        first, last = spans(roots := np.arange(size, dtype=np.int32)[None])
        totals = (sums[last] - sums[first]).astype(np.int64)
        cuts = np.flatnonzero(np.diff(totals.cumsum() // _LISTED_AT_ONCE)) + 1
        for words, counts in zip(np.split(roots, cuts, 1), np.split(totals, cuts), strict=True):
            levels = [Ngrams(words, counts)]
            while len(words) < order:
                first, last = spans(words)
                kinds = (last - first) * ((words[-1] != end_id) | (len(words) == 1))
                places = (last - kinds.cumsum()).repeat(kinds) + np.arange(kinds.sum())
                following = (keys[places] & word_mask).astype(np.int32)
                words = np.vstack([words.repeat(kinds, 1), following])
                levels.append(Ngrams(words, (sums[places + 1] - sums[places]).astype(np.int64)))
            padded = (
                Ngrams(np.pad(x, ((0, order - len(x)), (0, 0)), constant_values=NONE), counts)
                for x, counts in levels
            )
            yield combined(list(padded), adds=True)

    return build_trie(listed(), np.ones(order + 1, np.int64), size, end_id)

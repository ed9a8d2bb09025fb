"""Converts the counts of stored format 4 into a trie.

Format 4 has a sorted array of int64 *keys*, one for each n-gram of two words or more, and the
running sums of their counts. From its highest bits to its lowest, a key is

    the context's length - 1 | a hash of the context | the last word

A hash cannot be turned back into words. But a known context can be hashed, and the keys that follow
from that give its successors. So the n-grams are recovered level by level, from single words up.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nce_lm.base.arrays import Ids, Integers
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.trie import Trie, build_trie, unpruned_min_counts

# Both are fixed by the format. The multiplier is 2⁶⁴ over the golden ratio, as a signed int64.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_LENGTH_SHIFT = 60
# To bound the memory, first words are taken in groups whose counts add up to about this.
_TOKENS_PER_CHUNK = 1 << 18


def convert_hashed_counts(
    keys: Integers, sums: Integers, order: int, vocabulary_size: int, end_id: int
) -> Trie:
    """Return the trie of format 4's counts. Key i has the count sums[i + 1] - sums[i]."""
    table = _HashedCounts(keys, sums, vocabulary_size, end_id)
    return build_trie(table.iterate(order), unpruned_min_counts(order), vocabulary_size, end_id)


@dataclass(frozen=True)
class _HashedCounts:
    keys: Integers
    sums: Integers
    vocabulary_size: int
    end_id: int

    @property
    def word_mask(self) -> int:
        """The bits of a key that hold its last word."""
        return (1 << self.vocabulary_size.bit_length()) - 1

    def iterate(self, order: int) -> Iterator[Ngrams]:
        """Yield all the n-grams, in chunks, in dictionary order."""
        all_words = np.arange(self.vocabulary_size, dtype=np.int32)[None]
        word_counts = self._total_between(*self._find_successors(all_words))
        chunk_of_word = word_counts.cumsum() // _TOKENS_PER_CHUNK
        cuts = np.flatnonzero(np.diff(chunk_of_word)) + 1
        chunks = zip(np.split(all_words, cuts, 1), np.split(word_counts, cuts), strict=True)
        for first_words, counts in chunks:
            levels = [Ngrams(first_words, counts)]
            while len(levels) < order:
                levels.append(self._extend(levels[-1].words))
            yield Ngrams.sort_and_merge([_pad(level, order) for level in levels], add_counts=True)

    def _extend(self, contexts: Ids) -> Ngrams:
        """Return every n-gram that is one of [length, n] contexts followed by one more word."""
        starts, ends = self._find_successors(contexts)
        num_successors = ends - starts
        if len(contexts) > 1:
            # Nothing follows </s>. The hash would take it for <s>, which has the same id.
            num_successors[contexts[-1] == self.end_id] = 0
        # These are the indices from each start to its end, one range after another.
        range_offsets = (ends - num_successors.cumsum()).repeat(num_successors)
        indices = range_offsets + np.arange(num_successors.sum())
        last_words = (self.keys[indices] & self.word_mask).astype(np.int32)
        words = np.vstack([contexts.repeat(num_successors, 1), last_words])
        return Ngrams(words, self._total_between(indices, indices + 1))

    def _find_successors(self, contexts: Ids) -> tuple[Integers, Integers]:
        """Return where the keys that continue each of [length, n] contexts start and end."""
        length, num_contexts = contexts.shape
        # The hash takes the words from the latest back, and ignores any before the line's start.
        hashes = np.zeros(num_contexts, np.int64)
        is_in_line = np.ones(num_contexts, bool)
        for words in contexts[::-1]:
            hashes = (hashes + np.where(is_in_line, words + 1, 0)) * _HASH_MULTIPLIER
            hashes = (hashes ^ (hashes >> 32)) * _HASH_MULTIPLIER
            is_in_line &= words != self.end_id
        hash_mask = (1 << _LENGTH_SHIFT) - 1 - self.word_mask
        lowest_keys = ((length - 1) << _LENGTH_SHIFT) | (hashes & hash_mask)
        highest_keys = lowest_keys + self.word_mask
        return self.keys.searchsorted(lowest_keys), self.keys.searchsorted(highest_keys)

    def _total_between(self, starts: Integers, ends: Integers) -> Integers:
        """Return the summed counts of each range of keys."""
        return (self.sums[ends] - self.sums[starts]).astype(np.int64)


def _pad(ngrams: Ngrams, order: int) -> Ngrams:
    """Lengthen the n-grams to `order` rows with NONE."""
    missing_rows = order - len(ngrams.words)
    words = np.pad(ngrams.words, ((0, missing_rows), (0, 0)), constant_values=NONE)
    return Ngrams(words, ngrams.counts)

"""A set of n-grams in memory, which numbers them so that their values can be kept in arrays.

Anything that is known of the n-grams, such as their counts or probabilities, is a list with an
array for each level, in the order of the index.

Searching is slow beside array arithmetic. So an index finds each n-gram's context and suffix once,
and an index that is derived from it only renumbers them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Booleans, Doubles, Ids, Integers
from nce_lm.lm.ngrams.counts import NONE

# The words of some n-grams that all have the same length, as [length, n-grams]. Each n-gram is a
# column, so [-1] has all their last words.
NgramWords = NDArray[np.integer]
# The indices of some n-grams within their level. They have 32 bits to save memory.
NgramIndices = NDArray[np.int32]
# A number for each n-gram of a level.
Values = NDArray[np.number] | Booleans

# Several arrays of this many doubles fit in a level 2 cache.
_NGRAMS_PER_BLOCK = 1 << 13


@dataclass(frozen=True)
class NgramIndex:
    """A set of n-grams, which gives each one an *index* within its level.

    Level k has the n-grams of k + 1 words in dictionary order, and level 0 has every word, at its
    id. The set includes each n-gram's context. A back-off model needs each one's suffix too, which
    `with_all_suffixes` sees to.

    The three lists have an array for each level. A single word's context and suffix are the empty
    n-gram, which is given the index 0.
    """

    context_indices: list[NgramIndices]  # in the level before. They are in ascending order
    last_words: list[Ids]
    suffix_indices: list[NgramIndices]  # in the level before, or NONE for a suffix that is missing
    end_id: int

    @classmethod
    def of_words(cls, vocabulary_size: int, end_id: int) -> Self:
        """Return an index that has only level 0."""
        empty_ngrams = np.zeros(vocabulary_size, np.int32)
        words = np.arange(vocabulary_size, dtype=np.int32)
        return cls([empty_ngrams], [words], [empty_ngrams], end_id)

    @classmethod
    def build(
        cls, vocabulary_size: int, end_id: int, ngrams: Sequence[Sequence[NgramWords]]
    ) -> Self:
        """Index every word, the given n-grams, and any suffixes of theirs that are missing.

        They come as a list of arrays for bigrams, then one for trigrams, and so on. They may repeat
        each other, and must include every n-gram's context.
        """
        index = cls.of_words(vocabulary_size, end_id)
        for arrays in ngrams:
            keys = [index._key(index.find(words[:-1]), words[-1]) for words in arrays]
            index = index.with_level(*index._split_keys(_sorted_distinct(np.concatenate(keys))))
        return index.with_all_suffixes()

    @property
    def order(self) -> int:
        return len(self.last_words)

    @property
    def level_sizes(self) -> list[int]:
        """The number of n-grams in each level."""
        return [len(words) for words in self.last_words]

    @property
    def vocabulary_size(self) -> int:
        """V, the number of words."""
        return self.level_sizes[0]

    @property
    def num_ngrams(self) -> int:
        """The number of n-grams of two words or more."""
        return sum(self.level_sizes[1:])

    def used_contexts(self, level: int) -> NgramIndices:
        """Return the indices in the level before of the contexts that have any successors."""
        is_used = np.zeros(self.level_sizes[level - 1], bool)
        is_used[self.context_indices[level]] = True
        return where_true(is_used)

    def blocks(self, level: int) -> Iterator[slice]:
        """Cut a level into blocks, so that the temporary arrays of a formula stay small."""
        size = self.level_sizes[level]
        for start in range(0, size, _NGRAMS_PER_BLOCK):
            yield slice(start, min(start + _NGRAMS_PER_BLOCK, size))

    def ngram_words(self, level: int, indices: NgramIndices | slice = slice(None)) -> NgramWords:
        """Return the words of those n-grams of a level, or of all of them."""
        rows = []
        for position in range(level, -1, -1):
            rows.append(self.last_words[position][indices])
            indices = self.context_indices[position][indices]
        return np.array(rows[::-1])

    def find(self, ngram_words: NgramWords) -> NgramIndices:
        """Return the index of each n-gram in its level, or NONE if it is not listed."""
        indices: NgramIndices = ngram_words[0].astype(np.int32)
        for level, words in enumerate(ngram_words[1:], 1):
            indices = self.find_extensions(level, indices, words)
        return indices

    def find_extensions(
        self, level: int, contexts: NgramIndices, words: NDArray[np.integer]
    ) -> NgramIndices:
        """Return the index in `level` of each context followed by its word, or NONE.

        The contexts are indices in the level before. A context or a word may itself be NONE.
        """
        return core.find_extensions(
            self.context_indices[level],
            self.last_words[level],
            self.level_sizes[level - 1],
            contexts,
            np.ascontiguousarray(words, np.int32),
        )

    def sum_by_context(self, level: int, values: Values) -> Doubles:
        """Sum a level's values by context. The result has one sum for each n-gram of level - 1."""
        return self._sum_by(self.context_indices[level], level, values)

    def sum_by_suffix(self, level: int, values: Values) -> Doubles:
        """Sum a level's values by suffix. The result has one sum for each n-gram of level - 1."""
        return self._sum_by(self.suffix_indices[level], level, values)

    def with_level(self, contexts: NgramIndices, words: Ids) -> Self:
        """Return the index with one more level, whose n-grams are given in dictionary order."""
        if self.order == 1:
            suffixes = words
        else:
            # The suffix of (h, w) is the suffix of h, followed by w.
            context_suffixes = self.suffix_indices[-1][contexts]
            suffixes = self.find_extensions(self.order - 1, context_suffixes, words)
        return replace(
            self,
            context_indices=[*self.context_indices, contexts],
            last_words=[*self.last_words, words],
            suffix_indices=[*self.suffix_indices, suffixes],
        )

    def with_all_suffixes(self) -> Self:
        """Return the index with the suffixes that it lacks. If there are none, return it itself."""
        # An orphan is an n-gram whose suffix is missing.
        orphans_by_level = [
            self.ngram_words(level, where_true(self.suffix_indices[level] == NONE))
            for level in range(2, self.order)
        ]
        if not any(orphans.size for orphans in orphans_by_level):
            return self
        ngrams = [[self.ngram_words(level)] for level in range(1, self.order)]
        for orphans in orphans_by_level:
            for suffix_length in range(2, len(orphans)):
                ngrams[suffix_length - 2].append(orphans[-suffix_length:])
        return self.build(self.vocabulary_size, self.end_id, ngrams)

    def with_bigrams(self, bigrams: NgramWords) -> tuple[Self, Booleans]:
        """Return the index with those bigrams too, and whether each of its bigrams is old."""
        old_keys = self._key(self.context_indices[1], self.last_words[1])
        added_keys = self._key(bigrams[0], bigrams[1])
        keys = _sorted_distinct(np.concatenate([old_keys, added_keys]))
        new_indices = keys.searchsorted(old_keys).astype(np.int32)
        is_old = np.zeros(len(keys), bool)
        is_old[new_indices] = True

        contexts = self.context_indices.copy()
        words = self.last_words.copy()
        suffixes = self.suffix_indices.copy()
        contexts[1], words[1] = self._split_keys(keys)
        suffixes[1] = words[1]
        if self.order > 2:
            contexts[2] = new_indices[contexts[2]]
            suffixes[2] = new_indices[suffixes[2]]
        return type(self)(contexts, words, suffixes, self.end_id), is_old

    def subset(self, kept: Sequence[NgramIndices]) -> Self:
        """Return an index of the kept n-grams, given their indices in each level, ascending.

        Every single word must be kept, and so must each kept n-gram's context and suffix.
        """
        contexts = self.context_indices[:1]
        words = self.last_words[:1]
        suffixes = self.suffix_indices[:1]
        for level in range(1, self.order):
            new_indices = np.full(self.level_sizes[level - 1], NONE, np.int32)
            new_indices[kept[level - 1]] = np.arange(len(kept[level - 1]), dtype=np.int32)
            contexts.append(new_indices[self.context_indices[level][kept[level]]])
            words.append(self.last_words[level][kept[level]])
            suffixes.append(new_indices[self.suffix_indices[level][kept[level]]])
        return type(self)(contexts, words, suffixes, self.end_id)

    def _sum_by(self, groups: NgramIndices, level: int, values: Values) -> Doubles:
        sums = np.zeros(self.level_sizes[level - 1])
        for ngrams in self.blocks(level):
            # This is fast only if the types are the same.
            np.add.at(sums, groups[ngrams], values[ngrams].astype(float, copy=False))
        return sums

    def _key(self, contexts: NDArray[np.integer], words: NDArray[np.integer]) -> Integers:
        """Return a number for each n-gram, which ascends as a level's n-grams do."""
        keys: Integers = contexts.astype(np.int64)
        keys *= self.vocabulary_size
        keys += words
        return keys

    def _split_keys(self, keys: Integers) -> tuple[NgramIndices, Ids]:
        """Return the contexts and the words that have those keys."""
        contexts, words = np.divmod(keys, self.vocabulary_size)
        return contexts.astype(np.int32), words.astype(np.int32)


def where_true(mask: Booleans) -> NgramIndices:
    """Return the indices of the n-grams that a mask over their level selects."""
    return np.flatnonzero(mask).astype(np.int32)


def _sorted_distinct(keys: Integers) -> Integers:
    """Do what `np.unique` does, but by a stable sort, which is fast on runs of sorted keys."""
    keys = np.sort(keys, kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]

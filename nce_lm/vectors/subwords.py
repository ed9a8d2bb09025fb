"""Character n-grams, which give a vector even to a word that was never seen.

As in fastText (Bojanowski et al.), a word is put in angle brackets and cut into n-grams: the
3-grams of "cat" are "<ca", "cat" and "at>". Each n-gram has a row in a table. A known word's vector
is the mean of a row for the word itself and its n-grams' rows. An unseen word has only the latter.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Indices
from nce_lm.embedding.bags import NO_ROW, Bags

MAX_NGRAMS = 2_000_000  # As many as fastText has buckets by default.
_BRACKETS_PER_WORD = 2


class NgramIndex(ABC):
    """A way to find each n-gram's row: our `NgramVocabulary`, or fastText's `HashedNgrams`."""

    lengths: range  # Of the n-grams, in characters. It is empty if a model has none.

    @abstractmethod
    def look_up(self, words: Sequence[str]) -> tuple[Indices, Array]:
        """Return, for every n-gram of the words, its word's index, and its row or `NO_ROW`.

        The n-grams are in the order that `hash_ngrams` gives.
        """

    def bags(self, words: Sequence[str]) -> Bags:
        """Return the rows of each word's n-grams."""
        word_ids, rows = self.look_up(words)
        return Bags.from_pairs(word_ids, rows, len(words))

    def average_with_ngrams(
        self, words: Sequence[str], word_rows: Floats, ngram_table: Floats
    ) -> Floats:
        """Return, for each word, the mean of its row in `word_rows` and its n-grams' rows."""
        sums, sizes = self.bags(words).sums_and_sizes(ngram_table)
        return (word_rows + sums) / (sizes + 1)


@dataclass(frozen=True)
class NgramVocabulary(NgramIndex):
    """The n-grams that have rows, each known by a 64-bit hash, its *key*.

    Unlike with fastText's buckets, no two n-grams have the same row, and an n-gram that was never
    trained adds nothing to a new word.
    """

    lengths: range
    keys: NDArray[np.uint64]  # Sorted. Row i of the table belongs to keys[i].

    @classmethod
    def from_words(cls, words: Sequence[str], lengths: range) -> "NgramVocabulary":
        """Return the words' n-grams or, of over `MAX_NGRAMS`, those that the most words have."""
        _, all_keys = hash_ngrams(words, lengths)
        keys, counts = np.unique(all_keys, return_counts=True)
        if len(keys) > MAX_NGRAMS:
            commonest = np.argsort(-counts, kind="stable")[:MAX_NGRAMS]
            keys = keys[np.sort(commonest)]
        return cls(lengths, keys)

    def with_words(self, words: Sequence[str]) -> "NgramVocabulary":
        """Return a vocabulary that also has the n-grams of these words."""
        new_keys = self.from_words(words, self.lengths).keys
        return NgramVocabulary(self.lengths, np.union1d(self.keys, new_keys))

    def look_up(self, words: Sequence[str]) -> tuple[Indices, Indices]:
        word_ids, keys = hash_ngrams(words, self.lengths)
        if not len(self.keys):
            return word_ids, np.full(len(keys), NO_ROW)
        order = keys.argsort()  # Searching in sorted order stays in the processor's cache.
        rows = np.empty(len(keys), np.intp)
        rows[order] = self.keys.searchsorted(keys[order])
        found_keys = self.keys.take(rows, mode="clip")  # A search may end past the last key.
        return word_ids, np.where(found_keys == keys, rows, NO_ROW)

    def input_bags(self, words: Sequence[str]) -> Bags:
        """Return each word's rows in training's input table, which has the words' rows first.

        So word w's bag is the row w, and then its n-grams' rows, each plus the number of words.
        """
        word_ids, ngram_rows = self.look_up(words)
        ngram_rows[ngram_rows != NO_ROW] += len(words)
        word_rows = np.arange(len(words))
        return Bags.from_pairs(
            np.append(word_rows, word_ids), np.append(word_rows, ngram_rows), len(words)
        )


@dataclass(frozen=True)
class SubwordModel:
    """Gives an unseen word the vector (mean of its n-grams' rows - centre) * scale."""

    ngrams: NgramIndex
    table: Floats  # (n-grams or buckets, dim)
    # What the known words' vectors went through after training. See `weights.finish_vectors`.
    centre: Floats | float = 0.0
    scale: float = 1.0

    def guess_vectors(self, words: Sequence[str]) -> Floats:
        """Return (words, dim) vectors. A word with no known n-gram gets zeros."""
        means = self.ngrams.bags(words).means(self.table)
        has_ngrams = means.any(1, keepdims=True)
        return np.where(has_ngrams, (means - self.centre) * self.scale, means)


def hash_ngrams(
    words: Sequence[str], lengths: range, *, as_fasttext: bool = False
) -> tuple[Indices, NDArray[np.uint64]]:
    """Return, for every n-gram of every "<word>", its word's index and its hash.

    The n-grams are ordered by their word, then by their length, then by their position. The hashes
    are our keys or, with `as_fasttext`, fastText's.
    """
    if not lengths:
        words = []
    text = "".join(f"<{word}>" for word in words).encode(errors="replace")
    word_lengths = np.array([len(word) + _BRACKETS_PER_WORD for word in words], np.int64)
    return core.hash_ngrams(text, word_lengths, lengths.start, lengths.stop - 1, as_fasttext)

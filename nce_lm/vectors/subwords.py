"""Character n-grams, which give a vector even to a word that was never seen.

As in fastText (Bojanowski et al.), a word is put in angle brackets and cut into n-grams: the
3-grams of "cat" are "<ca", "cat" and "at>". Each n-gram has a row in a table. A known word's vector
is the mean of a row for the word itself and its n-grams' rows. An unseen word has only the latter.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Array, Floats, Indices
from nce_lm.vectors.bags import NO_ROW, Bags

MAX_NGRAMS = 2_000_000  # As many as fastText has buckets by default.
BRACKETS_PER_WORD = 2

# The constants of 64-bit FNV-1a, which is applied to code points. Stored models depend on them.
_FNV_BASIS = np.uint64(0xCBF29CE484222325)
_FNV_PRIME = np.uint64(0x100000001B3)


class NgramHash(NamedTuple):
    """A hash function that takes in one character at a time, for many strings at once."""

    initial: np.unsignedinteger[Any]  # The hash of the empty string.
    # Given some strings' hashes and one more code point for each, it returns the new hashes.
    extend: Callable[[Array, NDArray[np.uint32]], Array]


def _extend_keys(keys: Array, code_points: NDArray[np.uint32]) -> Array:
    return np.asarray((keys ^ code_points) * _FNV_PRIME)


_KEY_HASH = NgramHash(_FNV_BASIS, _extend_keys)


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
        _, all_keys = hash_ngrams(words, lengths, _KEY_HASH)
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
        word_ids, keys = hash_ngrams(words, self.lengths, _KEY_HASH)
        order = keys.argsort()  # Searching in sorted order stays in the processor's cache.
        rows = np.empty(len(keys), np.intp)
        rows[order] = self.keys.searchsorted(keys[order])
        padded_keys = np.append(self.keys, np.uint64(0))  # A search may end past the last key.
        return word_ids, np.where(padded_keys[rows] == keys, rows, NO_ROW)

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
    words: Sequence[str], lengths: range, hash_function: NgramHash
) -> tuple[Indices, Array]:
    """Return, for every n-gram of every "<word>", its word's index and its hash.

    The n-grams are ordered by their length, then by their word, then by their position.
    """
    if not lengths:
        words = []
    text = "".join(f"<{word}>" for word in words)
    code_points = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
    word_at = np.repeat(np.arange(len(words)), [len(word) + BRACKETS_PER_WORD for word in words])

    # After the pass for a length, hashes[i] is the hash of text[i : i + length].
    hashes = np.full(len(text), hash_function.initial)
    ngram_words = [word_at[:0]]  # The empty arrays give the results their types.
    ngram_hashes = [hashes[:0]]
    for length in range(1, lengths.stop):
        last_code_points = code_points[length - 1 :]
        num_spans = len(last_code_points)
        hashes = hash_function.extend(hashes[:num_spans], last_code_points)
        if length in lengths:
            first_words = word_at[:num_spans]
            is_within_word = first_words == word_at[length - 1 :]
            ngram_words.append(first_words[is_within_word])
            ngram_hashes.append(hashes[is_within_word])
    return np.concatenate(ngram_words), np.concatenate(ngram_hashes)

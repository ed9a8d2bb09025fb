"""The shapes that n-gram counts come in: the results of look-ups, and a sorted list."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Floats, Ids, Indices, Integers

NONE = -1  # stands in for a word, an n-gram or a context that is absent


class TokenCounts:
    """All that the gate needs to know of some tokens' counts, as the core's `TokenCounts` has it.

    `array` is [4, order - 1, tokens], and the other attributes are its four parts. They mean what
    the fields of `Matches` do, except that `repeats` is `total - num_successors`.
    """

    def __init__(self, array: Floats) -> None:
        self.array = array
        self.ngram_count, self.repeats, self.num_successors, self.pruned_total = array

    @classmethod
    def allocate(cls, num_contexts: int, num_tokens: int) -> "TokenCounts":
        """Return uninitialised counts."""
        return cls(np.empty((4, num_contexts, num_tokens), np.float32))

    def at(self, positions: Indices) -> "TokenCounts":
        """Return the counts of the tokens at those positions."""
        return TokenCounts(self.array.take(positions, axis=2))


class Matches(NamedTuple):
    """What the counts say of some tokens. Every field is [order - 1, tokens].

    Row k is for the context of the k + 1 words before each token. A context never reaches back
    beyond the <s> of its line. Where it would, the row repeats the one before. A context that the
    corpus does not have gives counts of zero.

    The fields are in the same order as in the core's `NgramMatch`.
    """

    ngram_count: Integers  # how often the token followed the context
    total: Integers  # how often any word did, not counting the pruned n-grams
    num_successors: Integers  # how many distinct words did, not counting the pruned n-grams
    pruned_total: Integers  # the summed counts of the context's pruned n-grams
    context_length: Integers  # the words in the context: k + 1, or fewer near the start of a line
    context_id: Integers  # the context's id in the trie, or NONE
    ngram_id: Integers  # the id of the context followed by the token, or NONE

    def token_counts(self) -> TokenCounts:
        """Return the part of the matches that the gate needs."""
        # This subtraction is done in integers, because float32 would round large counts.
        repeats = self.total - self.num_successors
        parts = [self.ngram_count, repeats, self.num_successors, self.pruned_total]
        return TokenCounts(np.array(parts, np.float32))

    def longest_ngram_lengths(self) -> Integers:
        """Return the length of the longest counted n-gram that ends at each token, at least 1."""
        matched_context_lengths = np.where(self.ngram_count > 0, self.context_length, 0)
        lengths: Integers = 1 + matched_context_lengths.max(0)
        return lengths


class Ngrams(NamedTuple):
    """A list of n-grams of mixed lengths, with their counts.

    A trie is read and built as a series of these chunks. They are then in dictionary order, where
    an n-gram comes just before the longer ones that start with it.
    """

    words: Ids  # [order, n-grams], with NONE after the end of a short n-gram
    counts: Integers  # [n-grams]

    @classmethod
    def concatenate(cls, chunks: Iterable["Ngrams"]) -> "Ngrams":
        """Return the chunks end to end, without sorting."""
        words, counts = zip(*chunks, strict=True)
        return cls(np.concatenate(words, -1), np.concatenate(counts))

    @classmethod
    def sort_and_merge(cls, chunks: Iterable["Ngrams"], *, add_counts: bool) -> "Ngrams":
        """Return the distinct n-grams of the chunks, in dictionary order.

        An n-gram that is listed several times gets the sum of its counts, or else the largest.
        """
        words, counts = cls.concatenate(chunks)
        order = len(words)
        sorted_words, counts = core.sort_and_merge_ngrams(
            np.ascontiguousarray(words), counts, order, add_counts
        )
        return cls(sorted_words.reshape(order, -1), counts)

    @property
    def lengths(self) -> Integers:
        """The number of words in each n-gram."""
        return np.asarray((self.words != NONE).sum(0))

    def subset(self, is_kept: Booleans) -> "Ngrams":
        return Ngrams(self.words[:, is_kept], self.counts[is_kept])

    def renumbered(self, new_ids: Ids) -> "Ngrams":
        """Return the n-grams with each word w replaced by new_ids[w]."""
        # As an index, NONE is the last element, so appending it makes NONE map to itself.
        mapping = np.append(new_ids, np.int32(NONE))
        return Ngrams(mapping[self.words], self.counts)

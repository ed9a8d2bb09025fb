"""A back-off n-gram model in memory, which is what an ARPA file describes.

The model lists some n-grams with their probabilities. With h' for h without its first word:

    p(w | h) = the listed probability    if (h, w) is listed
             = backoff(h) · p(w | h')    if not

backoff(h) makes the probabilities after h sum to one. It is 1 if h itself is not listed.

`NgramIndex` says which n-grams are listed. Anything that is known of them, such as their counts or
probabilities, is a list with an array for each level, in the order of that index.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans, Doubles, Integers
from nce_lm.base.properties import cached_property
from nce_lm.lm.ngrams.counts import NONE

# The words of some n-grams that all have the same length, as [length, n-grams]. Each n-gram is a
# column, so [-1] has all their last words.
NgramWords = NDArray[np.integer]

# A context leaves at least this probability to its unlisted words, so that rounding cannot make a
# back-off weight zero or infinite.
_MIN_UNLISTED_MASS = 1e-9


@dataclass(frozen=True)
class NgramIndex:
    """A set of n-grams, which gives each one an *index* within its level.

    Level k has the n-grams of k + 1 words, and level 0 has every word, at its id. The set always
    includes each n-gram's context and its suffix. An n-gram is stored as one number:

        key = (the index of its context in the level before) · V + its last word

    The keys are sorted, and an n-gram's index is the position of its key.
    """

    keys: list[Integers]  # for each level
    end_id: int

    @classmethod
    def build(
        cls, vocabulary_size: int, end_id: int, ngrams: Sequence[Sequence[NgramWords]]
    ) -> Self:
        """Index every word, the given n-grams, and any suffixes of theirs that are missing.

        They come as a list of arrays for bigrams, then one for trigrams, and so on. They may repeat
        each other, and must include every n-gram's context.
        """
        index = cls([np.arange(vocabulary_size)], end_id)
        for arrays in ngrams:
            keys = [
                index.find(ngram_words[:-1]) * vocabulary_size + ngram_words[-1]
                for ngram_words in arrays
            ]
            index = cls([*index.keys, _sorted_distinct(np.concatenate(keys))], end_id)

        # An orphan is an n-gram whose suffix is missing. Add all its suffixes, and start again.
        completed = [list(arrays) for arrays in ngrams]
        has_orphans = False
        for level in range(2, index.order):
            orphans = index.ngram_words(level, np.flatnonzero(index.suffix_indices[level] == NONE))
            if orphans.size:
                has_orphans = True
                for suffix_length in range(2, level + 1):
                    completed[suffix_length - 2].append(orphans[-suffix_length:])
        return cls.build(vocabulary_size, end_id, completed) if has_orphans else index

    @property
    def order(self) -> int:
        return len(self.keys)

    @property
    def vocabulary_size(self) -> int:
        """V, the number of words."""
        return len(self.keys[0])

    @property
    def num_ngrams(self) -> int:
        """The number of n-grams of two words or more."""
        return sum(len(keys) for keys in self.keys[1:])

    def context_indices(self, level: int) -> Integers:
        """Return the index of each n-gram's context, in the level before."""
        return self.keys[level] // self.vocabulary_size

    def last_words(self, level: int) -> Integers:
        """Return each n-gram's last word."""
        return self.keys[level] % self.vocabulary_size

    @cached_property
    def suffix_indices(self) -> list[Integers]:
        """For each level, the index of each n-gram's suffix, in the level before.

        A single word's suffix is the empty n-gram, which is given the index 0.
        """
        suffixes = [np.zeros(self.vocabulary_size, np.int64)]
        for level in range(1, self.order):
            # The suffix of (h, w) is the suffix of h, followed by w.
            context_suffixes = suffixes[-1][self.context_indices(level)]
            suffixes.append(
                self.find_extensions(level - 1, context_suffixes, self.last_words(level))
            )
        return suffixes

    def ngram_words(self, level: int, indices: Integers | None = None) -> NgramWords:
        """Return the words of those n-grams of a level, or of all of them."""
        if indices is None:
            indices = np.arange(len(self.keys[level]))
        ngram_words = np.empty((level + 1, len(indices)), np.int32)
        for position in range(level, -1, -1):
            indices, ngram_words[position] = np.divmod(
                self.keys[position][indices], self.vocabulary_size
            )
        return ngram_words

    def find(self, ngram_words: NgramWords) -> Integers:
        """Return the index of each n-gram in its level, or NONE if it is not listed."""
        indices: Integers = ngram_words[0].astype(np.int64)
        for level, words in enumerate(ngram_words[1:], 1):
            indices = self.find_extensions(level, indices, words)
        return indices

    def find_extensions(
        self, level: int, contexts: Integers, words: NDArray[np.integer]
    ) -> Integers:
        """Return the index in `level` of each context followed by its word, or NONE.

        The contexts are indices in the level before. A context or a word may itself be NONE.
        """
        keys = self.keys[level]
        # A context of NONE gives a negative key, which matches nothing.
        wanted_keys = np.where(words < 0, NONE, contexts * self.vocabulary_size + words)
        if len(keys) == 0:
            return np.full(len(wanted_keys), NONE)
        indices = keys.searchsorted(wanted_keys).clip(max=len(keys) - 1)
        return np.where(keys[indices] == wanted_keys, indices, NONE)

    def subset(self, is_kept: list[Booleans]) -> Self:
        """Return an index of the kept n-grams, given a mask for each level.

        Every single word must be kept, and so must each kept n-gram's context and suffix.
        """
        keys = [self.keys[0]]
        for level in range(1, self.order):
            contexts, words = np.divmod(self.keys[level][is_kept[level]], self.vocabulary_size)
            new_context_indices = is_kept[level - 1].cumsum() - 1
            keys.append(new_context_indices[contexts] * self.vocabulary_size + words)
        return replace(self, keys=keys)

    def sum_by_context(self, level: int, values: NDArray[np.number] | Booleans) -> Doubles:
        """Sum a level's values by context. The result has one sum for each n-gram of level - 1."""
        num_contexts = len(self.keys[level - 1])
        return np.bincount(self.context_indices(level), values, num_contexts).astype(float)


@dataclass(frozen=True)
class BackoffModel:
    """A back-off model. Its back-off weights follow from its probabilities."""

    index: NgramIndex
    probabilities: list[Doubles]  # for each level, p(w | h) of each listed n-gram (h, w)

    @cached_property
    def backoff_weights(self) -> list[Doubles]:
        """For each level but the last, the back-off weight of each n-gram as a context h.

        backoff(h) = (1 - Σ p(w | h)) / (1 - Σ p(w | h')), summed over the w listed after h
        """
        weights = []
        for level in range(1, self.index.order):
            unlisted_mass, lower_unlisted_mass = self._unlisted_masses(level)
            weights.append(unlisted_mass / lower_unlisted_mass)
        return weights

    def predict(self, ngram_words: NgramWords) -> Doubles:
        """Return p(w | h) for any n-grams (h, w). NONE may pad the front of a short context."""
        index = self.index
        words = ngram_words[-1]
        # Start with p(w), and take in one more word of the context at each level.
        probabilities: Doubles = np.take(self.probabilities[0], words)
        for level in range(1, min(len(ngram_words), index.order)):
            contexts = index.find(ngram_words[-level - 1 : -1])
            ngrams = index.find_extensions(level, contexts, words)
            has_context = contexts != NONE
            is_listed = ngrams != NONE
            probabilities[has_context] *= self.backoff_weights[level - 1][contexts[has_context]]
            probabilities[is_listed] = self.probabilities[level][ngrams[is_listed]]
        return probabilities

    def perplexity(self, ngram_words: NgramWords) -> float:
        """Return the perplexity of a text, given the n-gram that ends at each of its tokens."""
        return float(np.exp(-np.log(self.predict(ngram_words)).mean()))

    def pruning_costs(self, unigram: Doubles) -> list[Doubles]:
        """Return, for each level, the log-likelihood per token that dropping an n-gram costs.

        This is Stolcke's criterion. Without (h, w), the word w backs off, and h gets a new back-off
        weight b in place of its old one. With m(h) for the mass of the words not listed after h:

            cost = P(h) · (p(w | h) · ln(p(w | h) / (b · p(w | h'))) + m(h) · ln(backoff(h) / b))

        P(h) comes from the chain rule, starting with the `unigram` frequency of its first word.

        A single word's cost is infinite. No n-gram costs less than a longer one that needs it as a
        context or a suffix, so the n-grams above any threshold make a valid model.
        """
        index = self.index
        costs = [np.full(len(unigram), np.inf)]
        joint_probs = unigram  # P of each n-gram in the level before
        for level in range(1, index.order):
            contexts = index.context_indices(level)
            probs = self.probabilities[level]
            lower_probs = self._lower_order_probs(level)
            unlisted, lower_unlisted = (mass[contexts] for mass in self._unlisted_masses(level))
            new_backoff = (unlisted + probs) / (lower_unlisted + lower_probs)
            divergence = probs * np.log(probs / lower_probs / new_backoff)
            divergence += unlisted * np.log(unlisted / lower_unlisted / new_backoff)
            costs.append(joint_probs[contexts] * divergence)
            joint_probs = joint_probs[contexts] * probs

        for level in range(index.order - 1, 0, -1):
            np.maximum.at(costs[level - 1], index.context_indices(level), costs[level])
            np.maximum.at(costs[level - 1], index.suffix_indices[level], costs[level])
        return costs

    def subset(self, is_kept: list[Booleans]) -> Self:
        """Return the model with only the kept n-grams. `NgramIndex.subset` has the conditions."""
        probabilities = [
            probs[mask] for probs, mask in zip(self.probabilities, is_kept, strict=True)
        ]
        return replace(self, index=self.index.subset(is_kept), probabilities=probabilities)

    def _lower_order_probs(self, level: int) -> Doubles:
        """Return p(w | h') for each n-gram (h, w) of the level."""
        return self.probabilities[level - 1][self.index.suffix_indices[level]]

    def _unlisted_masses(self, level: int) -> tuple[Doubles, Doubles]:
        """For each context h of the level, return the mass of the words not listed after h.

        The first array has it under p(· | h), and the second under p(· | h').
        """
        mass = 1 - self.index.sum_by_context(level, self.probabilities[level])
        lower_mass = 1 - self.index.sum_by_context(level, self._lower_order_probs(level))
        return mass.clip(min=_MIN_UNLISTED_MASS), lower_mass.clip(min=_MIN_UNLISTED_MASS)


def _sorted_distinct(keys: Integers) -> Integers:
    """Do what `np.unique` does, but by a stable sort, which is fast on runs of sorted keys."""
    keys = np.sort(keys, kind="stable")
    return keys[np.diff(keys, prepend=-1) > 0]

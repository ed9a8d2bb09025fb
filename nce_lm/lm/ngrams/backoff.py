"""A back-off n-gram model in memory, which is what an ARPA file describes.

The model lists some n-grams with their probabilities. With h' for h without its first word:

    p(w | h) = the listed probability    if (h, w) is listed
             = backoff(h) · p(w | h')    if not

backoff(h) makes the probabilities after h sum to one. It is 1 if h itself is not listed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.properties import cached_property
from nce_lm.lm.ngrams.counts import NONE
from nce_lm.lm.ngrams.indexing import NgramIndex, NgramIndices, NgramWords

# A context leaves at least this probability to its unlisted words, so that rounding cannot make a
# back-off weight zero or infinite.
_MIN_UNLISTED_MASS = 1e-9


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
            unlisted, lower_unlisted = self._unlisted_masses(level)
            weights.append(unlisted / lower_unlisted)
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
            masses = self._unlisted_masses(level)
            level_costs = np.empty(index.level_sizes[level])
            for ngrams in index.blocks(level):
                contexts = index.context_indices[level][ngrams]
                probs = self.probabilities[level][ngrams]
                lower_probs = self._lower_order_probs(level, ngrams)
                unlisted, lower_unlisted = (mass[contexts] for mass in masses)
                new_backoff = (unlisted + probs) / (lower_unlisted + lower_probs)
                divergence = probs * np.log(probs / (lower_probs * new_backoff))
                divergence += unlisted * np.log(unlisted / (lower_unlisted * new_backoff))
                level_costs[ngrams] = joint_probs[contexts] * divergence
            costs.append(level_costs)
            if level + 1 < index.order:
                joint_probs = joint_probs[index.context_indices[level]] * self.probabilities[level]

        for level in range(index.order - 1, 0, -1):
            np.maximum.at(costs[level - 1], index.context_indices[level], costs[level])
            np.maximum.at(costs[level - 1], index.suffix_indices[level], costs[level])
        return costs

    def subset(self, kept: Sequence[NgramIndices]) -> Self:
        """Return the model with only the kept n-grams. `NgramIndex.subset` has the conditions."""
        probabilities = [
            probs[indices] for probs, indices in zip(self.probabilities, kept, strict=True)
        ]
        return replace(self, index=self.index.subset(kept), probabilities=probabilities)

    def _lower_order_probs(self, level: int, ngrams: slice = slice(None)) -> Doubles:
        """Return p(w | h') for those n-grams (h, w) of the level."""
        return self.probabilities[level - 1][self.index.suffix_indices[level][ngrams]]

    def _unlisted_masses(self, level: int) -> tuple[Doubles, Doubles]:
        """For each context h of the level, return the mass of the words not listed after h.

        The first array has it under p(· | h), and the second under p(· | h').
        """
        mass = self.index.sum_by_context(level, self.probabilities[level])
        lower_mass = self.index.sum_by_context(level, self._lower_order_probs(level))
        return unlisted_mass(mass), unlisted_mass(lower_mass)


def unlisted_mass(listed_mass: Doubles) -> Doubles:
    """Return the probability that is left to the unlisted words of each context."""
    mass = 1 - listed_mass
    return mass.clip(min=_MIN_UNLISTED_MASS, out=mass)

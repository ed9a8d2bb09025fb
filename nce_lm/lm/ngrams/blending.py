"""Makes a back-off model from discounted counts, and blends in what the network knows.

For each listed n-gram (h, w), with h' for h without its first word:

    p(w | h) = a · discounted(h, w) + leftover(h) · (m · network(w | h) + (1 - m) · p(w | h'))

leftover(h) is whatever the first term leaves of h's probability. With a = 1 and m = 0 this is plain
interpolated Kneser-Ney. Better values of a and m are fitted by `blend_fitting.py`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.lm.ngrams.backoff import BackoffModel
from nce_lm.lm.ngrams.indexing import NgramIndex, NgramIndices, NgramWords
from nce_lm.lm.ngrams.kneser_ney import DiscountedLevel, IndexedCounts


class LevelTerms(NamedTuple):
    """The terms of the formula above that no blend changes, for some n-grams (h, w) of a level."""

    discounted: Doubles
    network: Doubles | None  # None if the network has not been asked
    leftover: Doubles  # of h, when a is 1


class Blend(NamedTuple):
    """The m and a of the formula above, each from 0 to 1. The defaults give plain Kneser-Ney."""

    bigram_network_weight: float = 0  # m for bigrams
    longer_network_weight: float = 0  # m for longer n-grams
    bigram_count_scale: float = 1  # a for bigrams
    longer_count_scale: float = 1  # a for longer n-grams

    def apply(self, level: int, terms: LevelTerms, lower_probs: Doubles) -> Doubles:
        """Return p(w | h) by the formula above. `lower_probs` has p(w | h')."""
        if level == 1:
            network_weight, count_scale = self.bigram_network_weight, self.bigram_count_scale
        else:
            network_weight, count_scale = self.longer_network_weight, self.longer_count_scale
        fallback_probs = lower_probs
        if terms.network is not None:
            fallback_probs = network_weight * terms.network + (1 - network_weight) * lower_probs
        leftover = 1 - count_scale * (1 - terms.leftover)
        return count_scale * terms.discounted + leftover * fallback_probs


@dataclass(frozen=True)
class Blender:
    """What the counts and the network each say of the same n-grams, ready to be blended."""

    index: NgramIndex
    discounted: list[DiscountedLevel]  # for each level
    network_probs: list[Floats] | None = None  # for each level, network(w | h). Level 0 is unused

    @classmethod
    def from_counts(cls, counts: IndexedCounts) -> Self:
        discounted = [counts.discounted(level) for level in range(counts.index.order)]
        return cls(counts.index, discounted)

    def with_bigrams(self, bigrams: NgramWords) -> Self:
        """Return the blender with those bigrams listed too, as if they had a count of 0."""
        assert self.network_probs is None
        index, is_old = self.index.with_bigrams(bigrams)
        discounted = self.discounted.copy()
        probabilities = np.zeros(len(is_old))
        probabilities[is_old] = discounted[1].probabilities
        discounted[1] = discounted[1]._replace(probabilities=probabilities)
        if index.order > 2:
            leftover = np.ones(len(is_old))  # As a context, a new bigram has no successors.
            leftover[is_old] = discounted[2].leftover
            discounted[2] = discounted[2]._replace(leftover=leftover)
        return replace(self, index=index, discounted=discounted)

    def unigram_probs(self) -> Doubles:
        """Return p(w), which no blend changes. Single words back off to 1 / V."""
        unigrams = self.discounted[0]
        return unigrams.probabilities + unigrams.leftover / self.index.vocabulary_size

    def terms(self, level: int, ngrams: NgramIndices | slice) -> LevelTerms:
        """Return the terms of those n-grams of a level."""
        discounted = self.discounted[level]
        network_probs = self.network_probs
        return LevelTerms(
            discounted=discounted.probabilities[ngrams],
            network=network_probs[level][ngrams].astype(float) if network_probs else None,
            leftover=discounted.leftover[self.index.context_indices[level][ngrams]],
        )

    def build_model(self, blend: Blend) -> BackoffModel:
        """Return the model that the blend gives."""
        index = self.index
        probabilities = [self.unigram_probs()]
        for level in range(1, index.order):
            probs = np.empty(index.level_sizes[level])
            for ngrams in index.blocks(level):
                lower_probs = probabilities[-1][index.suffix_indices[level][ngrams]]
                probs[ngrams] = blend.apply(level, self.terms(level, ngrams), lower_probs)
            probabilities.append(probs)
        return BackoffModel(index, probabilities)

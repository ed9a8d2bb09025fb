"""Makes a back-off model from discounted counts, and blends in what the network knows.

For each listed n-gram (h, w), with h' for h without its first word:

    p(w | h) = a · discounted(h, w) + leftover(h) · (m · network(w | h) + (1 - m) · p(w | h'))

leftover(h) is whatever the first term leaves of h's probability. With a = 1 and m = 0 this is plain
interpolated Kneser-Ney. Better values of a and m are fitted to held-out text.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.lm.ngrams.backoff import BackoffModel, NgramIndex, NgramWords
from nce_lm.lm.ngrams.kneser_ney import DiscountedLevel, IndexedCounts


class Blend(NamedTuple):
    """The m and a of the formula above, each from 0 to 1. The defaults give plain Kneser-Ney."""

    bigram_network_weight: float = 0  # m for bigrams
    longer_network_weight: float = 0  # m for longer n-grams
    bigram_count_scale: float = 1  # a for bigrams
    longer_count_scale: float = 1  # a for longer n-grams


# Where the search for the best blend starts, and its steps. They were chosen by judgement.
_FIRST_BLEND = Blend(0.6, 0.4, 0.8, 0.8)
_SEARCH_STEPS = 0.2, 0.1
# A step that rounding takes this little beyond 0 or 1 is still tried, at that limit.
_ROUNDING_MARGIN = 0.01


@dataclass(frozen=True)
class Blender:
    """What the counts and the network each say of the same n-grams, ready to be blended."""

    index: NgramIndex
    discounted: list[DiscountedLevel]  # for each level
    network_probs: list[Doubles] | None = None  # for each level, network(w | h). Level 0 is unused

    @classmethod
    def from_counts(cls, counts: IndexedCounts, network_probs: list[Doubles] | None = None) -> Self:
        discounted = [counts.discounted(level) for level in range(counts.index.order)]
        return cls(counts.index, discounted, network_probs)

    def build_model(self, blend: Blend) -> BackoffModel:
        """Return the model that the blend gives. Single words back off to 1 / V."""
        index = self.index
        unigrams = self.discounted[0]
        probabilities = [unigrams.probabilities + unigrams.leftover / index.vocabulary_size]
        for level in range(1, index.order):
            if level == 1:
                network_weight, count_scale = blend.bigram_network_weight, blend.bigram_count_scale
            else:
                network_weight, count_scale = blend.longer_network_weight, blend.longer_count_scale
            fallback_probs = probabilities[-1][index.suffix_indices[level]]  # p(w | h')
            if self.network_probs:
                fallback_probs += network_weight * (self.network_probs[level] - fallback_probs)

            discounted = self.discounted[level]
            leftover = 1 - count_scale * (1 - discounted.leftover)
            probabilities.append(
                count_scale * discounted.probabilities
                + leftover[index.context_indices(level)] * fallback_probs
            )
        return BackoffModel(index, probabilities)

    def fit_blend(self, held_out: NgramWords) -> Blend:
        """Return the blend that gives the lowest perplexity to the n-grams of a held-out text.

        It is a coordinate search. Each number in turn moves up, and then down, for as long as that
        helps. Then the same is done with a smaller step.
        """
        # Every trial builds a model, so first drop the contexts that the text does not use.
        relevant = self._subset(self._find_ngrams_with_used_contexts(held_out))

        def perplexity(blend: list[float]) -> float:
            return relevant.build_model(Blend(*blend)).perplexity(held_out)

        best = list(_FIRST_BLEND)
        best_perplexity = perplexity(best)
        for step, coordinate, direction in product(_SEARCH_STEPS, range(len(best)), (1, -1)):
            while True:
                value = best[coordinate] + direction * step
                if not -_ROUNDING_MARGIN < value < 1 + _ROUNDING_MARGIN:
                    break
                trial = best.copy()
                trial[coordinate] = min(max(value, 0.0), 1.0)
                trial_perplexity = perplexity(trial)
                if not trial_perplexity < best_perplexity:  # which also stops at NaN
                    break
                best = trial
                best_perplexity = trial_perplexity
        return Blend(*best)

    def _find_ngrams_with_used_contexts(self, ngram_words: NgramWords) -> list[Booleans]:
        """Return a mask for each level: all words, and the n-grams whose context the text uses."""
        index = self.index
        masks = [np.ones(index.vocabulary_size, bool)]
        for level in range(1, index.order):
            # A context that is not listed has the index NONE, which lands in one spare element.
            is_used = np.zeros(len(index.keys[level - 1]) + 1, bool)
            is_used[index.find(ngram_words[-level - 1 : -1])] = True
            is_kept_context = is_used[:-1] & masks[-1]
            masks.append(is_kept_context[index.context_indices(level)])
        return masks

    def _subset(self, is_kept: list[Booleans]) -> Self:
        assert self.network_probs
        discounted = [self.discounted[0]]
        for level in range(1, self.index.order):
            probabilities, leftover = self.discounted[level]
            discounted.append(
                DiscountedLevel(probabilities[is_kept[level]], leftover[is_kept[level - 1]])
            )
        network_probs = [
            probs[mask] for probs, mask in zip(self.network_probs, is_kept, strict=True)
        ]
        index = self.index.subset(is_kept)
        return replace(self, index=index, discounted=discounted, network_probs=network_probs)

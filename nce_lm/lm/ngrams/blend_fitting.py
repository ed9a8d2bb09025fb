"""Fits the numbers of a `Blend` to held-out text, without building a model for each trial.

A token's probability needs only the n-grams that end at it, and its contexts' back-off weights. A
weight needs the total probability of the words that are listed after the context. The formula in
`blending.py` is linear in discounted(h, w) and network(w | h), so it gives that total from the sums
of those two. They are summed once, and a trial then takes time only for each token.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Integers
from nce_lm.lm.ngrams.backoff import unlisted_mass
from nce_lm.lm.ngrams.blending import Blend, Blender, LevelTerms
from nce_lm.lm.ngrams.counts import NONE
from nce_lm.lm.ngrams.indexing import NgramIndices, NgramWords, Values, where_true

# Where the search for the best blend starts, and its steps. They were chosen by judgement.
_FIRST_BLEND = Blend(0.6, 0.4, 0.8, 0.8)
_SEARCH_STEPS = 0.2, 0.1
# A step that rounding takes this little beyond 0 or 1 is still tried, at that limit.
_ROUNDING_MARGIN = 0.01


def fit_blend(blender: Blender, held_out: NgramWords) -> Blend:
    """Return the blend that gives the lowest perplexity to the n-grams of a held-out text.

    It is a coordinate search. Each number in turn moves up, and then down, for as long as that
    helps. Then the same is done with a smaller step.
    """
    text = BlendedText(blender, held_out)
    best = list(_FIRST_BLEND)
    best_perplexity = text.perplexity(_FIRST_BLEND)
    for step, coordinate, direction in product(_SEARCH_STEPS, range(len(best)), (1, -1)):
        while True:
            value = best[coordinate] + direction * step
            if not -_ROUNDING_MARGIN < value < 1 + _ROUNDING_MARGIN:
                break
            trial = best.copy()
            trial[coordinate] = min(max(value, 0.0), 1.0)
            trial_perplexity = text.perplexity(Blend(*trial))
            if not trial_perplexity < best_perplexity:  # which also stops at NaN
                break
            best = trial
            best_perplexity = trial_perplexity
    return Blend(*best)


class _SuccessorSums(NamedTuple):
    """Sums over the words that are listed after some contexts. Each array has one for each."""

    unigram_probs: Doubles
    terms: list[LevelTerms]  # from level 1 up to that of the listed n-grams


class _LevelMatches(NamedTuple):
    """What one level says of a text's tokens."""

    listed_tokens: Integers  # the positions of those whose n-gram is listed
    listed_terms: LevelTerms  # for those n-grams
    backed_off_tokens: Integers  # the positions of those that have only their context listed
    backed_off_sums: _SuccessorSums  # for those contexts


class BlendedText:
    """A text, with all that is needed to find its perplexity under any blend."""

    def __init__(self, blender: Blender, ngram_words: NgramWords) -> None:
        """`ngram_words` has the n-gram that ends at each token."""
        index = blender.index
        words = ngram_words[-1]
        self._unigram_probs = blender.unigram_probs()[words]
        self._levels = []
        for level in range(1, index.order):
            contexts = index.find(ngram_words[-level - 1 : -1])
            ngrams = index.find_extensions(level, contexts, words)
            listed = np.flatnonzero(ngrams != NONE)
            backed_off = np.flatnonzero((ngrams == NONE) & (contexts != NONE))
            matches = _LevelMatches(
                listed_tokens=listed,
                listed_terms=blender.terms(level, ngrams[listed]),
                backed_off_tokens=backed_off,
                backed_off_sums=_sum_over_successors(blender, level, contexts[backed_off]),
            )
            self._levels.append(matches)

    def perplexity(self, blend: Blend) -> float:
        """Return the perplexity that `Blender.build_model(blend)` would give to the text."""
        probs = self._unigram_probs.copy()
        for level, matches in enumerate(self._levels, 1):
            listed = matches.listed_tokens
            probs[listed] = blend.apply(level, matches.listed_terms, probs[listed])
            probs[matches.backed_off_tokens] *= _backoff_weights(blend, matches.backed_off_sums)
        return float(np.exp(-np.log(probs).mean()))


def _backoff_weights(blend: Blend, sums: _SuccessorSums) -> Doubles:
    listed_masses = [sums.unigram_probs]  # under each level's probabilities
    for level, terms in enumerate(sums.terms, 1):
        listed_masses.append(blend.apply(level, terms, listed_masses[-1]))
    return unlisted_mass(listed_masses[-1]) / unlisted_mass(listed_masses[-2])


def _sum_over_successors(blender: Blender, level: int, contexts: NgramIndices) -> _SuccessorSums:
    """Sum the terms of the n-grams in `level` that have those contexts, and of their suffixes."""
    assert blender.network_probs
    index = blender.index
    is_wanted = np.zeros(index.level_sizes[level - 1], bool)
    is_wanted[contexts] = True
    ngrams = where_true(is_wanted[index.context_indices[level]])
    # The sums are made for the distinct contexts, and then copied to each place that has one.
    distinct_contexts, places = np.unique(contexts, return_inverse=True)
    groups = distinct_contexts.searchsorted(index.context_indices[level][ngrams])

    def sum_by_context(values: Values) -> Doubles:
        return np.bincount(groups, values, len(distinct_contexts))[places].astype(float)

    terms: list[LevelTerms] = []
    suffix_contexts = contexts
    for suffix_level in range(level, 0, -1):
        discounted = blender.discounted[suffix_level]
        level_terms = LevelTerms(
            discounted=sum_by_context(discounted.probabilities[ngrams]),
            network=sum_by_context(blender.network_probs[suffix_level][ngrams]),
            leftover=discounted.leftover[suffix_contexts],
        )
        terms.insert(0, level_terms)
        ngrams = index.suffix_indices[suffix_level][ngrams]
        suffix_contexts = index.suffix_indices[suffix_level - 1][suffix_contexts]
    return _SuccessorSums(sum_by_context(blender.unigram_probs()[ngrams]), terms)

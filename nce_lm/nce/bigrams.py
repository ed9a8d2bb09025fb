"""Bigram noise, which depends on the previous word v, and so is harder to tell from the data.

    q(w | v) = mass(v, w) + (1 - Σ_x mass(v, x)) · u(w)
    mass(v, w) = BIGRAM_FRACTION · max(c(v, w) - 1, 0) / c(v)

c is a count in the corpus, and u is the unigram distribution. Subtracting 1 drops the bigrams that
were seen once, which are most of the table and say little about new text.

This file computes the masses, from which both torch and the core draw. It must not import torch.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Integers

# At most this fraction of bigram noise comes from the bigram counts, chosen by judgement. The rest
# is unigram noise, without which the model could not learn about pairs that it has never seen.
BIGRAM_FRACTION = 0.5

# Each distinct bigram's key, in ascending order, and its count. A key is v · V + w.
BigramCounts = tuple[Integers, Integers]


class BigramMasses(NamedTuple):
    """The bigrams that have a mass. Their masses lie end to end on a line, in their keys' order."""

    keys: Integers
    # [bigrams + 1]: where each bigram's mass starts on the line, and then where the last one ends.
    masses_before: Doubles
    # [V + 1]: the index of the first bigram that starts with each word, and then their number.
    first_bigrams: Integers


def compute_bigram_masses(bigram_counts: BigramCounts, vocabulary_size: int) -> BigramMasses:
    keys, counts = bigram_counts
    context_totals = np.bincount(keys // vocabulary_size, counts, vocabulary_size)
    is_repeated = counts > 1
    keys = keys[is_repeated]
    contexts = keys // vocabulary_size
    masses = BIGRAM_FRACTION * (counts[is_repeated] - 1) / context_totals[contexts]
    return BigramMasses(
        keys=keys,
        masses_before=np.concatenate([[0.0], masses.cumsum()]),
        first_bigrams=contexts.searchsorted(np.arange(vocabulary_size + 1)),
    )

"""The loss that both backends minimise: telling a word's true neighbours from noise words.

A word's *input vector* is the mean of its bag of rows in the input table. From each position in the
text comes a *hidden vector* h, which predicts some *targets*:

    skip-gram   h is the word's input vector. The targets are its neighbours in the line.
    CBOW        h is the weighted mean of the neighbours' input vectors. The target is the word.

A neighbour at distance d has the weight (window + 1 - d) / window. The log-odds that a word w is a
true target, and not noise, are

    score = h · contexts[w] + offsets[w]

A true pair costs -ln sigmoid(score), and each of `noise_ratio` noise words -ln sigmoid(-score).
"""

from dataclasses import dataclass

import numpy as np

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.embedding.bags import Bags


@dataclass(frozen=True)
class Objective:
    """Everything in the loss besides the two tables."""

    is_cbow: bool
    window: int  # The number of neighbours on each side.
    end_id: int  # The id of </s>, which no window crosses.
    bags: Bags  # Each word's rows in the input table.
    noise_ratio: int  # NCE's k: the number of noise words that each true pair is weighed against.
    offsets: Floats  # (vocabulary,)


def score_offsets(name: str, unigram: Doubles, noise: Doubles, noise_ratio: int) -> Floats:
    """Return each word's offset under the objective "binary" or "negative".

    Binary NCE adds ln(unigram(w) / (k · noise(w))), so that unigram(w) · exp(h · contexts[w])
    becomes a probability whatever the noise. word2vec's negative sampling adds nothing.
    """
    if name == "binary":
        return np.log(unigram / noise_ratio / noise).astype(np.float32)
    return np.zeros(len(unigram), np.float32)

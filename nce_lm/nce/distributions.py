"""The noise distributions q(w) that do not depend on the history.

To add one:

1. Write a function below. It takes the unigram distribution u, whose words may be in any order,
   and the setting `noise.power`, which only "unigram" uses. It returns q for the same words. q must
   sum to 1 and be positive for every word, since the losses take its logarithm.
2. List it in `DISTRIBUTIONS`.
3. Add its name to `NoiseConfig.name` in `config/schema.py`.

Language models, word vectors and `NceOutput` can then all use it. For noise that depends on the
history or on the batch, subclass `Noise` in `noise.py` instead. This file must not import torch.
"""

import math
from collections.abc import Callable

import numpy as np

from nce_lm.base.arrays import Doubles

# The default k when each token draws its own noise. It is small because every such draw gathers a
# row of the table, whereas shared noise is scored by one matrix product.
DEFAULT_UNSHARED_SAMPLES = 25


def unigram_distribution(unigram: Doubles, power: float) -> Doubles:
    """Return q(w) ∝ u(w) ** power. A power below 1 draws rare words more often."""
    weights = unigram**power
    return weights / float(weights.sum())


def uniform_distribution(unigram: Doubles, power: float) -> Doubles:
    """Return q(w) = 1 / V."""
    return np.full(len(unigram), 1 / len(unigram))


def log_uniform_distribution(unigram: Doubles, power: float) -> Doubles:
    """Return Zipf's law, q(w) = ln((r + 2) / (r + 1)) / ln(V + 1).

    r is the word's rank by frequency, and is 0 for the commonest word.
    """
    commonest_first = np.argsort(-unigram, kind="stable")
    frequency_ranks = commonest_first.argsort()
    return np.log1p(1 / (frequency_ranks + 1)) / math.log1p(len(unigram))


# The keys are values of the setting `noise.name`.
DISTRIBUTIONS: dict[str, Callable[[Doubles, float], Doubles]] = {
    "unigram": unigram_distribution,
    "uniform": uniform_distribution,
    "log-uniform": log_uniform_distribution,
}

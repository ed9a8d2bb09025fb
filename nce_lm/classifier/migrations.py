"""Reads the classifiers that earlier releases stored."""

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.storage.tensors import Arrays

# Format 6 kept the hashes of at most this many training texts: those with the lowest hashes.
_MAX_STORED_HASHES = 100_000


def upgrade_classifier(weights: Arrays) -> Arrays:
    """Return a classifier's weights as today's format has them. Its answers do not change.

    Format 6 read a text as a set of terms, trusted every text, and had plain sigmoids.
    """
    if "reference_length" in weights:
        return weights
    return {name: array for name, array in weights.items() if name != "hashes"} | {
        "reference_length": np.array(0),
        "full_coverage": np.zeros(0, np.float32),
        "counts_symbols": np.zeros(0, np.uint8),
        "is_one_vs_all": np.array(not weights["are_exclusive"], np.uint8),
        "competition": np.array(0, np.float32),
        "knots": np.array([0, 1], np.float32),
        "knot_logits": np.array([0, 1], np.float32),
    }


def upgrade_trained_texts(weights: Arrays) -> tuple[Doubles, float]:
    """Return the hashes of the texts that a classifier without signatures has learnt, and the
    limit below which that list is complete.

    A run of format 6 has the lowest of its hashes among its weights. An export has none.
    """
    if "hashes" not in weights:
        return np.zeros(0), 0.0
    hashes = weights["hashes"]
    return hashes, float(hashes.max()) if len(hashes) == _MAX_STORED_HASHES else 1.0

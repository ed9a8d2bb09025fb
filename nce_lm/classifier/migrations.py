"""Reads the classifiers that earlier releases stored. The first had format 6."""

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.storage.tensors import Arrays

# Format 6 kept the hashes of at most this many training texts: those with the lowest hashes.
_MAX_STORED_HASHES = 100_000


def upgrade_classifier(arrays: Arrays) -> Arrays:
    """Return a classifier's arrays as today's format has them. Its answers do not change."""
    if "reference_length" not in arrays:
        arrays = _upgrade_format_6(arrays)
    # A model that began in format 6 may lack this array even if it has been exported since. Such a
    # model trusts every text, so the value is never used.
    return {"copies_per_text": np.array(1)} | arrays


def _upgrade_format_6(arrays: Arrays) -> Arrays:
    return arrays | {
        # With this length, the core reads a text as format 6 did: as a set of terms.
        "reference_length": np.array(0),
        # It trusted every text.
        "full_coverage": np.zeros(0, np.float32),
        "counts_symbols": np.zeros(0, np.uint8),
        # For texts with several labels, it always had plain sigmoids.
        "is_one_vs_all": np.array(not arrays["are_exclusive"], np.uint8),
        "competition": np.array(0, np.float32),
        "knots": np.array([0, 1], np.float32),
        "knot_logits": np.array([0, 1], np.float32),
    }


def upgrade_trained_texts(arrays: Arrays) -> tuple[Doubles, float]:
    """Return `TrainedTexts.hashes` and `.hash_limit` for a classifier that has no signatures.

    A run of format 6 has the lowest of its hashes among its weights. An export has none.
    """
    if "hashes" not in arrays:
        return np.zeros(0), 0.0
    hashes = arrays["hashes"]
    may_be_incomplete = len(hashes) == _MAX_STORED_HASHES
    if may_be_incomplete:
        return hashes, float(hashes.max())
    return hashes, 1.0

"""Drops rows of a classifier's table, to make it safe to hand on or to make it small."""

import numpy as np

from nce_lm.base.arrays import Array
from nce_lm.classifier.coverage import MIN_FULL_COVERAGE, TypicalTexts, full_coverages
from nce_lm.config.schema import ClassifierConfig
from nce_lm.storage.tensors import Arrays

_OF_EACH_ROW = "buckets", "counts", "codes", "scales"


def with_rows(
    weights: Arrays, rows: Array, features: ClassifierConfig, typical: TypicalTexts | None
) -> Arrays:
    """Return the model with only those rows. Its `counts` must have a number for each row.

    It knows less of every text than before, so the coverage that it asks for is measured again.
    Without typical texts that cannot be done, and it asks for half as much as before.
    """
    if len(rows) == len(weights["buckets"]):
        return weights
    pruned = weights | {name: weights[name][rows] for name in _OF_EACH_ROW if name in weights}
    asks_for_coverage = len(weights["full_coverage"]) > 0  # A model of format 6 does not.
    if asks_for_coverage and typical:
        pruned["full_coverage"] = full_coverages(pruned, features, typical)
    elif asks_for_coverage:
        pruned["full_coverage"] = np.maximum(weights["full_coverage"] / 2, MIN_FULL_COVERAGE)
    return pruned


def without_rare_rows(
    weights: Arrays, features: ClassifierConfig, typical: TypicalTexts | None
) -> Arrays:
    """Return the model without the features that only one text has."""
    return with_rows(weights, np.flatnonzero(weights["counts"] > 1), features, typical)

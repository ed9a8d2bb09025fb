"""Drops rows of a classifier's table, to make it safe to hand on or to make it small.

The functions take a sample of the training texts as `typical`, or None if the model has kept none.
"""

from dataclasses import replace

import numpy as np

from nce_lm.base.arrays import Array, Floats
from nce_lm.classifier.coverage import MIN_FULL_COVERAGE, TypicalTexts, measure_full_coverage
from nce_lm.classifier.weights import Table, Weights

# When a model has to be small, more rows are worth more than more bits.
_SHRUNK_BITS = 4
# A row's importance is its squared norm times its count to this power. That is, it goes by how far
# the row moves how many texts.
_COUNT_POWER = 1.5

# These bound the size of the temporary arrays.
_ROWS_AT_ONCE = 1 << 14
_MAX_COMPARED_SCORES = 1 << 22

_EPSILON = 1e-9  # With this, scores of zero give a factor of one.


def keep_rows(weights: Weights, rows: Array, typical: TypicalTexts | None) -> Weights:
    """Return the model with only those rows, which must be in rising order.

    It knows less of every text than before, so each label's full coverage is measured again.
    Without typical texts that cannot be done, and it is halved instead.
    """
    if len(rows) == weights.num_rows:
        return weights
    pruned = replace(
        weights,
        buckets=weights.buckets[rows],
        counts=weights.counts[rows],
        table=weights.table.select(rows),
    )
    trusts_every_text = len(weights.full_coverage) == 0
    if trusts_every_text:
        return pruned
    if typical:
        full_coverage = measure_full_coverage(pruned, typical)
    else:
        full_coverage = np.maximum(weights.full_coverage / 2, MIN_FULL_COVERAGE)
    return replace(pruned, full_coverage=full_coverage)


def drop_rare_rows(weights: Weights, typical: TypicalTexts | None) -> Weights:
    """Return the model without the features that only one text has."""
    return keep_rows(weights, np.flatnonzero(weights.counts > 1), typical)


def shrunk_row_bytes(dim: int) -> int:
    """Return the size in a file of each row that `shrink` keeps."""
    bucket_and_scale_bytes = 4 + 4
    return dim * _SHRUNK_BITS // 8 + bucket_and_scale_bytes


def shrink(weights: Weights, max_rows: int, typical: TypicalTexts | None) -> Weights:
    """Return the model with only its most important rows, at 4 bits."""
    most_important_first = np.argsort(-_row_importances(weights), kind="stable")
    shrunk = keep_rows(weights, np.sort(most_important_first[:max_rows]), typical)
    shrunk = replace(shrunk, table=Table.quantised(shrunk.table.as_floats(), _SHRUNK_BITS))
    if not typical:
        return shrunk

    # Fewer rows add up to less, which would lower every probability. So they are all scaled by the
    # factor that best restores the scores, in the sense of least squares.
    before = _scores_without_biases(weights, typical)
    after = _scores_without_biases(shrunk, typical)
    factor = float((before @ after + _EPSILON) / (after @ after + _EPSILON))
    return replace(shrunk, table=shrunk.table.scaled(factor))


def _row_importances(weights: Weights) -> Array:
    squared_norms = []
    for start in range(0, weights.num_rows, _ROWS_AT_ONCE):
        rows = weights.table.select(slice(start, start + _ROWS_AT_ONCE)).as_floats()
        squared_norms.append(np.vecdot(rows, rows))
    importances: Array = np.concatenate(squared_norms) * weights.counts**_COUNT_POWER
    return importances


def _scores_without_biases(weights: Weights, typical: TypicalTexts) -> Floats:
    """Return the typical texts' scores as one vector, for as many labels as fit in memory."""
    max_labels = max(_MAX_COMPARED_SCORES // len(typical.label_ids), 1)
    label_vectors = weights.label_vectors[:max_labels]
    without_biases = replace(
        weights,
        label_vectors=label_vectors,
        biases=np.zeros(len(label_vectors), np.float32),
        full_coverage=np.zeros(0, np.float32),
        symbols_are_evidence=np.zeros(0, bool),
        head=None,
        scale=None,
    )
    scores, _ = without_biases.uncalibrated_scores(typical.texts)
    return scores.ravel()

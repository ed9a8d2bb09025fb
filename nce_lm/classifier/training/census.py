"""Counts how many texts have each feature.

The counts decide which features get rows, how fast each row learns, and which rows an export keeps.
The core counts in an array with a *cell* for every bucket. A cell holds its count above its lowest
COUNT_SHIFT bits, which the core uses to recognise a copy of the previous text.
"""

from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Ids, Integers
from nce_lm.base.progress import ProgressCallback, ignore_progress
from nce_lm.classifier.features import build_dictionary
from nce_lm.classifier.training.examples import BLOCK_BYTES, Role
from nce_lm.classifier.training.samples import Sample
from nce_lm.classifier.training.training_set import TrainingSet
from nce_lm.config.schema import ClassifierConfig

_MAX_COUNT = np.iinfo(np.uint32).max >> core.COUNT_SHIFT


class Census(NamedTuple):
    """A sample, and the features that it has."""

    sample: Sample
    buckets: Ids  # In rising order.
    counts: Array  # How many texts have each bucket. Exact copies count once.
    shared_by_secrets: Integers  # The only buckets that may learn from possible secrets.


def take_census(
    data: TrainingSet,
    sample: Sample,
    features: ClassifierConfig,
    update: ProgressCallback = ignore_progress,
) -> Census:
    """Count the sample's features. A possible secret adds only to those that many secrets share."""
    examples = data.examples
    cells = np.zeros(core.NUM_BUCKETS, np.uint32)
    secret_cells = np.zeros(core.NUM_BUCKETS, np.uint32)
    dictionary = build_dictionary(features, data.reference_length)
    num_done = 0
    for indices in sample.shuffled_blocks():
        # The core counts copies once if they follow each other.
        by_hash = indices[np.argsort(examples.text_hashes[indices])]
        estimated_bytes = len(indices) * examples.training_bytes // examples.num_training
        for part in np.array_split(by_hash, 1 + estimated_bytes // BLOCK_BYTES):
            # The parent's counts include the examples that it has kept.
            uncounted = part[examples.roles[part] != Role.KEPT_BY_PARENT]
            hashes = examples.text_hashes[uncounted]
            dictionary.count_buckets(data.marked.texts, uncounted, hashes, cells, secret_cells)
            num_done += len(part)
            update(num_done)

    shared_by_secrets = _add_shared_counts(cells, secret_cells, data.marked.min_shared)
    buckets = np.flatnonzero(cells > 0).astype(np.int32)
    return Census(sample, buckets, cells[buckets] >> core.COUNT_SHIFT, shared_by_secrets)


def _add_shared_counts(cells: Array, secret_cells: Array, min_shared: int) -> Integers:
    """Add to `cells` the counts of the buckets that enough secrets share, and return those."""
    in_secrets = np.flatnonzero(secret_cells > 0)
    shared = in_secrets[(secret_cells[in_secrets] >> core.COUNT_SHIFT) >= min_shared]
    totals = (cells[shared] >> core.COUNT_SHIFT) + (secret_cells[shared] >> core.COUNT_SHIFT)
    cells[shared] = np.minimum(totals, _MAX_COUNT) << core.COUNT_SHIFT
    return shared

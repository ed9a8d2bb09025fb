"""Counts how many texts have each feature.

The counts decide which features get rows, how fast each row learns, and which rows an export keeps.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Ids, Integers
from nce_lm.base.progress import ProgressCallback, ignore_progress
from nce_lm.classifier.copies import HASH_RANGE, differs_from_previous
from nce_lm.classifier.counting import count_buckets
from nce_lm.classifier.features import build_dictionary
from nce_lm.classifier.training.examples import Role
from nce_lm.classifier.training.samples import Sample
from nce_lm.classifier.training.training_set import TrainingSet
from nce_lm.config.schema import ClassifierConfig

_MAX_COUNT = (1 << 20) - 1  # Features that more texts have all learn at the same rate.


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
    threads: int,
    update: ProgressCallback = ignore_progress,
) -> Census:
    """Count the sample's features. A possible secret adds only to those that many secrets share.

    `update` is called with the fraction that is done.
    """
    dictionary = build_dictionary(features, data.reference_length)
    indices = _choose_texts_to_count(sample)
    sizes = data.examples.text_sizes(indices)
    counts, secret_counts = count_buckets(
        dictionary, data.marked.texts, indices, sizes, threads, update
    )
    shared_by_secrets = np.flatnonzero(secret_counts >= data.marked.min_shared)
    counts[shared_by_secrets] += secret_counts[shared_by_secrets]
    buckets = np.flatnonzero(counts > 0).astype(np.int32)
    return Census(sample, buckets, np.minimum(counts[buckets], _MAX_COUNT), shared_by_secrets)


def _choose_texts_to_count(sample: Sample) -> Integers:
    """Return the indices of the sample's examples in order, with only one of any exact copies."""
    examples = sample.examples
    # The parent's counts include the examples that it has kept.
    indices = np.flatnonzero(sample.is_member & (examples.roles != Role.KEPT_BY_PARENT))
    # Among millions of texts, many have the same hash by chance, so their sizes must match too.
    keys = examples.text_sizes(indices) * HASH_RANGE + examples.text_hashes[indices]
    order = np.argsort(keys)
    is_counted = np.empty(len(indices), bool)
    is_counted[order] = differs_from_previous(keys[order])
    return indices[is_counted]

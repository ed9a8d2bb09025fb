"""Makes the weights that training starts from."""

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids, aligned_zeros
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.features import are_enabled
from nce_lm.classifier.training.census import Census
from nce_lm.classifier.training.plan import FEW_LABELS
from nce_lm.classifier.training.training_set import TrainingSet, are_labels_exclusive
from nce_lm.classifier.weights import Table, Weights
from nce_lm.config.schema import ClassifierConfig, Config

_MAX_TABLE_NUMBERS = 1 << 26  # That is 256 MiB of floats.
_MANY_ROWS = 1 << 19  # With more, the features of a single text are not worth their room.


def initial_weights(
    data: TrainingSet, census: Census, plan: Config, random: np.random.Generator
) -> Weights:
    """Return the parent's weights where it has any, and otherwise rows of zeros.

    The biases always start from the labels' frequencies in the new examples. The full coverage is
    left empty, since `fit` measures it.
    """
    examples = data.examples
    parent = data.parent
    dim = plan.model.dim
    assert dim is not None
    buckets, counts = _choose_rows(census, plan.classifier, parent, dim)
    table = aligned_zeros(len(buckets), dim)
    label_vectors = _spread_vectors(examples.num_labels, dim, random)
    if parent:
        _copy_from_parent(parent, buckets, table, label_vectors)

    label_frequencies = (examples.label_counts + 0.5) / (examples.num_training + 1)
    are_exclusive = are_labels_exclusive(examples, parent)
    is_one_vs_all = not are_exclusive and plan.objective.name == "binary"
    odds = label_frequencies / (1 - label_frequencies) if is_one_vs_all else label_frequencies
    return Weights(
        features=plan.classifier,
        reference_length=data.reference_length,
        buckets=buckets,
        counts=counts,
        table=Table(dim, table),
        label_vectors=label_vectors,
        biases=np.log(odds).astype(np.float32),
        is_one_vs_all=is_one_vs_all,
        calibration=_initial_calibration(are_exclusive, is_one_vs_all, parent),
        full_coverage=np.zeros(0, np.float32),
        symbols_are_evidence=data.typical.symbols_are_evidence,
        copies_per_text=data.copies_per_text,
        scale=examples.scale,
    )


def _choose_rows(
    census: Census, features: ClassifierConfig, parent: Weights | None, dim: int
) -> tuple[Ids, Array]:
    """Return the buckets that get rows, and their counts. If there are too many, the rarest go."""
    # The trials share one census, which may have kinds of feature that this plan switches off.
    is_enabled = are_enabled(census.buckets, features)
    buckets = census.buckets[is_enabled]
    counts = census.counts[is_enabled]
    if parent:
        # Some of the texts may be the parent's too, so the counts must not be added up.
        all_counts = np.zeros(core.NUM_BUCKETS, np.uint32)
        all_counts[parent.buckets] = parent.counts
        all_counts[buckets] = np.maximum(all_counts[buckets], counts)
        buckets = np.flatnonzero(all_counts > 0).astype(np.int32)
        counts = all_counts[buckets]

    num_in_several_texts = int((counts > 1).sum())
    max_rows = min(_MAX_TABLE_NUMBERS // dim, max(num_in_several_texts, _MANY_ROWS))
    if len(buckets) <= max_rows:
        return buckets, counts
    commonest_first = np.argsort(-counts.astype(np.int32), kind="stable")
    kept = np.sort(commonest_first[:max_rows])
    return buckets[kept], counts[kept]


def _spread_vectors(num_labels: int, dim: int, random: np.random.Generator) -> Floats:
    """Return a unit vector for each label. They lie as far apart as the width allows."""
    vectors = aligned_zeros(num_labels, dim)
    if num_labels <= dim:
        vectors[:] = np.eye(num_labels, dim)
        return vectors
    vectors[:] = random.standard_normal((num_labels, dim), np.float32)
    if num_labels <= FEW_LABELS:
        # There are too many to be orthogonal. Orthonormal columns spread them evenly all the same.
        vectors[:] = np.linalg.qr(vectors).Q
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def _copy_from_parent(parent: Weights, buckets: Ids, table: Floats, label_vectors: Floats) -> None:
    """Copy the parent's rows and label vectors. For a wider model, they are padded with 0."""
    _, rows, parent_rows = np.intersect1d(
        buckets, parent.buckets, assume_unique=True, return_indices=True
    )
    table[rows, : parent.dim] = parent.table.select(parent_rows).as_floats()
    num_parent_labels = len(parent.label_vectors)
    label_vectors[:num_parent_labels] = 0
    label_vectors[:num_parent_labels, : parent.dim] = parent.label_vectors


def _initial_calibration(
    are_exclusive: bool, is_one_vs_all: bool, parent: Weights | None
) -> Calibration:
    """Return the calibration that the model keeps if too few examples can be held out to fit one.

    That is the parent's, if it suits. Otherwise it gives the probabilities that training used.
    """
    if (
        parent
        and parent.calibration.are_exclusive == are_exclusive
        and parent.is_one_vs_all == is_one_vs_all
    ):
        return parent.calibration
    if are_exclusive or is_one_vs_all:
        return Calibration(are_exclusive)
    return Calibration(are_exclusive, competition=1.0)  # Labels may coincide, but had a softmax.

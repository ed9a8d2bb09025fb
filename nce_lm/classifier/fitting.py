"""Fits one model's weights, by SGD in the core."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids, Integers, aligned_zeros
from nce_lm.base.errors import NceLmError
from nce_lm.base.progress import Update, ignore
from nce_lm.base.workers import side_by_side
from nce_lm.classifier.calibration import unfitted_calibration
from nce_lm.classifier.coverage import TypicalTexts, full_coverages
from nce_lm.classifier.examples import KEPT_BY_PARENT, Examples, Sample
from nce_lm.classifier.features import alphabet, are_used, dictionary_of
from nce_lm.classifier.model import rows_of
from nce_lm.classifier.secrets import MarkedTexts
from nce_lm.config.schema import ClassifierConfig, Config
from nce_lm.nce.alias import alias_table
from nce_lm.storage.tensors import Arrays
from nce_lm.training.core_objectives import core_objective
from nce_lm.training.loop import Budget

FEW_LABELS = 1024  # With more, NCE is quicker than scoring them all.

_MAX_TABLE_NUMBERS = 1 << 26
_MANY_ROWS = 1 << 19  # With more, those of a single text are not worth their room.
_BATCH_SIZE = 16
_STEP_BYTES = 1 << 19  # for each thread
_MAX_STEP_EXAMPLES = 1 << 14
_MIN_STEPS = 50  # so that the rate falls smoothly
_CENSUS_BYTES = 4 << 20  # that are counted in one call

# A row's rate goes by its inverse document frequency to this power. In tf-idf the power is 2.
_RARITY_POWER = 3
_NGRAM_RATE = 0.25  # against that of a word
_OUTPUT_RATE = 0.2

# The reference length is this quantile of the training texts' lengths. On validation text, a lower
# one suits the identification of languages, and a higher one suits `20news`.
_LENGTH_QUANTILE = 0.6
_MIN_REFERENCE_LENGTH = 32
_LENGTH_SAMPLE = 2000  # texts


@dataclass(frozen=True)
class TrainingSet:
    """All that the models of one run are fitted from."""

    examples: Examples
    marked: MarkedTexts
    typical: TypicalTexts
    reference_length: int
    copies_per_text: int  # how many near copies a text usually has, with itself
    parent: Arrays  # the weights to start from, or nothing


class Census(NamedTuple):
    """The features of a sample."""

    buckets: Ids
    counts: Array  # of the texts that have each. Exact copies count once.
    shared_by_secrets: Array  # the only buckets that may learn from possible secrets
    num_texts: int


def choose_reference_length(examples: Examples, parent: Arrays) -> int:
    """Return the number of words above which a text's terms are weighted by their share of it."""
    lengths = alphabet().count_words(examples.texts, examples.spread_sample(_LENGTH_SAMPLE))
    usual_length = int(np.quantile(lengths, _LENGTH_QUANTILE))
    return max(usual_length, _MIN_REFERENCE_LENGTH, int(parent.get("reference_length", 0)))


def take_census(
    data: TrainingSet, sample: Sample, features: ClassifierConfig, update: Update = ignore
) -> Census:
    """Count the sample's features. A possible secret adds only to those that many secrets share."""
    examples = data.examples
    cells = np.zeros(core.BUCKETS, np.uint32)
    secret_cells = np.zeros(core.BUCKETS, np.uint32)
    dictionary = dictionary_of(features, data.reference_length)
    num_texts = 0
    for block in sample.blocks():
        # The core counts copies once if they follow each other.
        in_order = block[np.argsort(examples.text_hashes[block])]
        block_bytes = len(block) * examples.size // examples.count
        for piece in np.array_split(in_order, 1 + block_bytes // _CENSUS_BYTES):
            uncounted = piece[
                examples.split_keys[piece] < KEPT_BY_PARENT
            ]  # The parent counted the others.
            hashes = examples.text_hashes[uncounted]
            dictionary.count(data.marked.texts, uncounted, hashes, cells, secret_cells)
            num_texts += len(piece)
            update(num_texts)

    in_secrets = np.flatnonzero(secret_cells > 0)
    public_counts = cells[in_secrets] >> core.COUNT_SHIFT
    secret_counts = secret_cells[in_secrets] >> core.COUNT_SHIFT
    totals = public_counts + secret_counts
    is_shared = secret_counts >= data.marked.min_shared
    max_count = np.iinfo(np.uint32).max >> core.COUNT_SHIFT
    cells[in_secrets[is_shared]] = np.minimum(totals[is_shared], max_count) << core.COUNT_SHIFT
    buckets = np.flatnonzero(cells > 0).astype(np.int32)
    return Census(buckets, cells[buckets] >> core.COUNT_SHIFT, in_secrets[is_shared], num_texts)


def fit(
    data: TrainingSet,
    sample: Sample,
    census: Census,
    plan: Config,
    threads: int,
    started: float,
    update: Update = ignore,
) -> Arrays:
    """Return the weights of a model of the sample, and as "trained" how many examples it saw.

    The threads share the weights without locks. The plan's time limit counts from `started`.
    """
    examples = data.examples
    train = plan.train
    assert train.epochs and train.row_learning_rate
    random = np.random.default_rng(train.seed)
    weights = _initial_weights(data, census, plan, random)
    noise_distribution = np.sqrt(examples.counts + 1)
    noise_distribution /= noise_distribution.sum()
    model = _core_model(data, weights, plan, census, np.log(noise_distribution))
    thresholds, aliases = alias_table(noise_distribution)

    def with_noise(chosen: Integers) -> tuple[Integers, Ids, int]:
        """Return the examples, the noise labels of all their batches, and a seed for dropout."""
        num_draws = math.ceil(len(chosen) / _BATCH_SIZE) * (plan.noise.samples or 0)
        points = random.random(num_draws) * len(examples.names)
        cells = points.astype(int)
        noise = np.where(points - cells < thresholds[cells], cells, aliases[cells])
        return chosen, noise.astype(np.int32), int(random.integers(2**63))

    def learn(rate: float, piece: tuple[Integers, Ids, int]) -> float:
        chosen, noise, seed = piece
        return model.learn(chosen, noise, rate, seed)

    step_size = min(
        threads * _STEP_BYTES * examples.count / examples.size,
        train.epochs * census.num_texts / _MIN_STEPS,
        _MAX_STEP_EXAMPLES,
    )
    budget = Budget(plan, census.num_texts, started)
    num_trained = 0
    for chosen in _endless_steps(sample, math.ceil(step_size), train.seed):
        spent = budget.spent(num_trained)
        if spent == 1 and num_trained > 0:
            break
        pieces = [with_noise(piece) for piece in np.array_split(chosen, threads)]
        loss = sum(side_by_side(partial(learn, train.row_learning_rate * (1 - spent)), pieces))
        if not math.isfinite(loss):
            raise NceLmError("training diverged. Lower train.row_learning_rate with --set.")
        num_trained += len(chosen)
        update(spent, f"loss {loss / len(chosen):.3f}")

    weights["full_coverage"] = full_coverages(weights, plan.classifier, data.typical)
    weights["counts_symbols"] = data.typical.counts_symbols.astype(np.uint8)
    weights["trained"] = np.array(num_trained)
    return weights


def _core_model(
    data: TrainingSet, weights: Arrays, plan: Config, census: Census, log_noise: Array
) -> core.LabelModel:
    """Return the core's trainer, which changes the weights in place."""
    examples = data.examples
    num_labels = len(examples.names)
    objective = plan.objective.name
    if objective == "softmax":  # which is the sampled one, with no noise given
        objective = "sampled-softmax"
    is_one_vs_all = bool(weights["is_one_vs_all"])
    # Separate questions about few labels are best asked along directions that stay apart.
    has_fixed_vectors = is_one_vs_all and num_labels <= FEW_LABELS
    return core.LabelModel(
        dictionary=dictionary_of(plan.classifier, data.reference_length, weights["buckets"]),
        texts=data.marked.texts,
        labels=examples.labels,
        label_edges=examples.label_edges,
        dim=plan.model.dim,
        batch=_BATCH_SIZE,
        objective=core_objective(objective),
        are_exclusive=not is_one_vs_all,
        dropout=plan.model.dropout or 0.0,
        output_rate=0.0 if has_fixed_vectors else _OUTPUT_RATE,
        table=weights["codes"],
        vectors=weights["vectors"],
        biases=weights["biases"],
        squares=np.zeros(2 * num_labels, np.float32),
        rates=_row_rates(weights["buckets"], weights["counts"], census.num_texts),
        log_q=log_noise.astype(np.float32),
        may_learn_secrets=np.isin(weights["buckets"], census.shared_by_secrets).astype(np.uint8),
    )


def _row_rates(buckets: Ids, counts: Array, num_texts: int) -> Floats:
    """Return each row's factor on the learning rate. A rare feature learns faster."""
    if len(buckets) == 0:
        return np.zeros(0, np.float32)
    inverse_frequencies = 1 + np.log((1 + max(num_texts, counts.max())) / (1 + counts))
    rates = inverse_frequencies**_RARITY_POWER
    rates /= np.average(rates, weights=counts)
    rates[buckets >= core.BUCKETS // 2] *= _NGRAM_RATE
    result: Floats = rates.astype(np.float32)
    return result


def _endless_steps(sample: Sample, step_size: int, seed: int) -> Iterator[Integers]:
    """Yield the examples of each step, for one epoch after another."""
    for epoch in itertools.count():
        for block in sample.blocks(seed + epoch):
            for start in range(0, len(block), step_size):
                yield block[start : start + step_size]


def _initial_weights(
    data: TrainingSet, census: Census, plan: Config, random: np.random.Generator
) -> Arrays:
    """Return the weights to start from: the parent's where it has any, and otherwise zero rows."""
    examples = data.examples
    parent = data.parent
    dim = plan.model.dim or 0
    buckets, counts = _choose_rows(census, plan.classifier, parent, dim)
    table = aligned_zeros(len(buckets), dim)
    vectors = _spread_vectors(len(examples.names), dim, random)
    if parent:
        _, rows, parents_rows = np.intersect1d(buckets, parent["buckets"], True, True)
        parents_labels, parents_dim = parent["vectors"].shape
        table[rows, :parents_dim] = rows_of(parent, parents_rows)
        vectors[:parents_labels] = 0
        vectors[:parents_labels, :parents_dim] = parent["vectors"]

    are_exclusive = not examples.have_several_labels(parent)
    is_one_vs_all = not are_exclusive and plan.objective.name == "binary"
    calibration = unfitted_calibration(are_exclusive, is_one_vs_all).as_weights()
    has_same_outputs = bool(parent) and bool(parent["are_exclusive"]) == are_exclusive
    if has_same_outputs and bool(parent["is_one_vs_all"]) == is_one_vs_all:
        calibration = {name: parent[name] for name in calibration}
    return calibration | {
        "buckets": buckets,
        "counts": counts,
        "codes": table,
        "vectors": vectors,
        "biases": np.log((examples.counts + 0.5) / (examples.count + 1)).astype(np.float32),
        "is_one_vs_all": np.array(is_one_vs_all, np.uint8),
        "reference_length": np.array(data.reference_length),
        "copies_per_text": np.array(data.copies_per_text),
    }


def _choose_rows(
    census: Census, features: ClassifierConfig, parent: Arrays, dim: int
) -> tuple[Ids, Array]:
    """Return the buckets that get rows, and their counts. If there are too many, the rarest go."""
    is_used = are_used(census.buckets, features)
    buckets = census.buckets[is_used]
    counts = census.counts[is_used]
    if parent:
        # Some of the texts may be the parent's own, so the counts must not be added up.
        all_counts = np.zeros(core.BUCKETS, np.uint32)
        all_counts[parent["buckets"]] = parent["counts"]
        all_counts[buckets] = np.maximum(all_counts[buckets], counts)
        buckets = np.flatnonzero(all_counts > 0).astype(np.int32)
        counts = all_counts[buckets]
    max_rows = min(_MAX_TABLE_NUMBERS // dim, max(int((counts > 1).sum()), _MANY_ROWS))
    if len(counts) <= max_rows:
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
        vectors[:] = np.linalg.qr(vectors)[0]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors

"""Trains one model, by SGD in the core (`core/classifier/label_learner.h`).

A *step* is one call to the core in each thread. The core takes its examples a batch at a time, and
the threads change the weights at once, without locks. Between steps, this module lowers the
learning rate linearly towards zero, and draws the noise labels if the objective needs any.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.base.progress import ProgressCallback, ignore_progress
from nce_lm.base.workers import map_with_thread_each
from nce_lm.classifier.coverage import measure_full_coverage
from nce_lm.classifier.features import FIRST_NGRAM_BUCKET, build_dictionary
from nce_lm.classifier.training.census import Census
from nce_lm.classifier.training.initialisation import initial_weights
from nce_lm.classifier.training.plan import FEW_LABELS
from nce_lm.classifier.training.samples import Sample
from nce_lm.classifier.training.training_set import TrainingSet
from nce_lm.classifier.weights import Weights
from nce_lm.config.schema import Config
from nce_lm.nce.alias import alias_table
from nce_lm.training.budget import Budget
from nce_lm.training.core_objectives import core_objective

_BATCH_SIZE = 16  # The examples of a batch share their noise labels.

# A step is kept short, since the clock and Ctrl-C are looked at only between steps.
_STEP_BYTES_PER_THREAD = 1 << 19
_MAX_STEP_EXAMPLES_PER_THREAD = 1 << 14
_MIN_STEPS = 50  # The learning rate changes between steps, and should fall smoothly.

# A row's learning rate goes by its inverse document frequency to this power. In tf-idf the power
# is 2.
_RARITY_POWER = 3
_NGRAM_RATE_FACTOR = 0.25  # A character n-gram learns more slowly than a word that is as rare.
_LABEL_VECTOR_RATE = 0.2  # The labels' vectors learn by Adagrad, at this rate.


class Fitted(NamedTuple):
    """A trained model, which has yet to be calibrated."""

    weights: Weights
    num_examples_trained: int  # An example counts once for each epoch.


def fit(
    data: TrainingSet,
    census: Census,
    plan: Config,
    *,
    threads: int,
    started: float,
    update: ProgressCallback = ignore_progress,
) -> Fitted:
    """Train a model on the sample that the census has counted.

    The plan's time limit counts from `started`, by `time.monotonic`. After each step, `update` is
    called with the fraction of the training that is done.
    """
    assert plan.train.row_learning_rate
    random = np.random.default_rng(plan.train.seed)
    weights = initial_weights(data, census, plan, random)
    learner = _Learner(data, census, plan, weights, random)

    step_size = _choose_step_size(census.sample, plan, threads)
    budget = Budget(plan, census.sample.size, started)
    num_trained = 0
    for indices in _endless_steps(census.sample, step_size, plan.train.seed):
        progress = budget.fraction_spent(num_trained)
        if progress == 1 and num_trained > 0:  # Even with no time left, it takes one step.
            break
        loss = learner.take_step(indices, plan.train.row_learning_rate * (1 - progress), threads)
        if not math.isfinite(loss):
            raise NceLmError(
                f"training diverged. Lower train.row_learning_rate with {option('--set')}."
            )
        num_trained += len(indices)
        update(progress, f"loss {loss / len(indices):.3f}")

    full_coverage = measure_full_coverage(weights, data.typical)
    return Fitted(replace(weights, full_coverage=full_coverage), num_trained)


def _choose_step_size(sample: Sample, plan: Config, threads: int) -> int:
    """Return the number of examples in a step, over all the threads."""
    assert plan.train.epochs
    examples = sample.examples
    by_bytes = threads * _STEP_BYTES_PER_THREAD * examples.num_training / examples.training_bytes
    by_steps = plan.train.epochs * sample.size / _MIN_STEPS
    return math.ceil(min(by_bytes, by_steps, threads * _MAX_STEP_EXAMPLES_PER_THREAD))


def _endless_steps(sample: Sample, step_size: int, seed: int) -> Iterator[Integers]:
    """Yield the indices of each step's examples, for one epoch after another."""
    for epoch in itertools.count():
        for indices in sample.shuffled_blocks(seed + epoch):
            for start in range(0, len(indices), step_size):
                yield indices[start : start + step_size]


class _ThreadWork(NamedTuple):
    """One thread's part of a step."""

    indices: Integers
    noise_labels: Ids  # For all of its batches.
    seed: int  # For dropout, and for the choice among a text's labels.


class _Learner:
    """Changes the weights in place, a step at a time."""

    def __init__(
        self,
        data: TrainingSet,
        census: Census,
        plan: Config,
        weights: Weights,
        random: np.random.Generator,
    ) -> None:
        # Noise labels are drawn by the square root of their counts.
        noise_probabilities = np.sqrt(data.examples.label_counts + 1)
        noise_probabilities /= noise_probabilities.sum()
        self._keep_probabilities, self._aliases = alias_table(noise_probabilities)
        self._noise_per_batch = plan.noise.samples or 0
        self._random = random
        self._model = _build_core_learner(data, census, plan, weights, noise_probabilities)

    def take_step(self, indices: Integers, learning_rate: float, threads: int) -> float:
        """Learn from those examples, and return their summed loss."""
        work = []
        for part in np.array_split(indices, threads):
            num_batches = math.ceil(len(part) / _BATCH_SIZE)
            noise_labels = self._draw_noise(num_batches * self._noise_per_batch)
            work.append(_ThreadWork(part, noise_labels, seed=int(self._random.integers(2**63))))

        def learn(part: _ThreadWork) -> float:
            return self._model.learn(part.indices, part.noise_labels, learning_rate, part.seed)

        return sum(map_with_thread_each(learn, work))

    def _draw_noise(self, num_draws: int) -> Ids:
        """Draw labels by the alias method, which `nce/alias.py` explains."""
        # A point's whole part chooses the cell, and its fractional part one of the cell's labels.
        points = self._random.random(num_draws) * len(self._aliases)
        cells = points.astype(int)
        keeps_cell = points - cells < self._keep_probabilities[cells]
        return np.where(keeps_cell, cells, self._aliases[cells]).astype(np.int32)


def _build_core_learner(
    data: TrainingSet, census: Census, plan: Config, weights: Weights, noise_probabilities: Doubles
) -> core.LabelModel:
    examples = data.examples
    objective = plan.objective.name
    if objective == "softmax":  # Given no noise, the core's sampled softmax scores every label.
        objective = "sampled-softmax"
    # With a sigmoid for each of few labels, it is best if their vectors stay as far apart as they
    # start, so they are not trained.
    has_fixed_label_vectors = weights.is_one_vs_all and examples.num_labels <= FEW_LABELS
    return core.LabelModel(
        dictionary=build_dictionary(weights.features, weights.reference_length, weights.buckets),
        texts=data.marked.texts,
        labels=examples.label_ids,
        label_offsets=examples.label_offsets,
        dim=weights.dim,
        batch_size=_BATCH_SIZE,
        objective=core_objective(objective),
        are_exclusive=not weights.is_one_vs_all,
        dropout=plan.model.dropout or 0.0,
        output_rate=0.0 if has_fixed_label_vectors else _LABEL_VECTOR_RATE,
        feature_table=weights.table.codes,
        label_vectors=weights.label_vectors,
        label_biases=weights.biases,
        # Adagrad has two sums for each label: one for its vector, and one for its bias.
        gradient_squares=np.zeros(2 * examples.num_labels, np.float32),
        row_rates=_row_rate_factors(weights, census.sample.size),
        log_noise_probs=np.log(noise_probabilities).astype(np.float32),
        may_learn_secrets=np.isin(weights.buckets, census.shared_by_secrets).astype(np.uint8),
    )


def _row_rate_factors(weights: Weights, num_texts: int) -> Floats:
    """Return each row's factor on the learning rate. A rare feature learns faster."""
    if weights.num_rows == 0:
        return np.zeros(0, np.float32)
    counts = weights.counts
    num_texts = max(num_texts, counts.max())  # A parent's counts may come from more texts.
    inverse_document_frequencies = 1 + np.log((1 + num_texts) / (1 + counts))
    factors = inverse_document_frequencies**_RARITY_POWER
    factors /= np.average(factors, weights=counts)
    factors[weights.buckets >= FIRST_NGRAM_BUCKET] *= _NGRAM_RATE_FACTOR
    result: Floats = factors.astype(np.float32)
    return result

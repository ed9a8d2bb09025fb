"""Learns a table whose sums imitate a teacher's vectors of whole texts.

1. The teacher reads each token of its vocabulary alone, and then the corpus's texts.
2. The table starts as the tokens' vectors, with less weight for the common ones. One linear map,
   fitted to the texts, improves every row at once, even those of tokens that the corpus lacks.
3. The rows of the corpus's tokens are trained, with the teacher's vectors as the texts' partners.
"""

import math
import time
from collections.abc import Iterator

import numpy as np

from nce_lm.base.arrays import Floats, Integers
from nce_lm.embedding.bags import Bags
from nce_lm.storage.tensors import Arrays
from nce_lm.vectors.text_training.learner import TableLearner
from nce_lm.vectors.text_training.sampling import Sample
from nce_lm.vectors.text_training.tasks import Task, embed_bags, find_shared_rows
from nce_lm.vectors.text_training.teacher import Teacher
from nce_lm.vectors.word_vectors import row_norms, unit_rows

# Of a time limit, the vocabulary gets at most this fraction, and the texts get the rest.
_VOCABULARY_TIME_FRACTION = 0.35
# The teacher is given this much at a time. The clock and Ctrl-C are looked at only in between.
_BATCHES_PER_THREAD = 12

# These were tuned on held-out texts of `banking77` and `stsb`, and half of the queries of
# `cranfield`. Having the teacher also read parts of the texts, or texts with some tokens swapped,
# doubled the time and gained under 0.005 on the first two.
_REMOVED_MEAN = 0.8  # The teacher's vectors lose this much of their mean, which says nothing.
_SMOOTHING = 1e-3  # A token of this frequency starts with half the length of a rare one.
_MAP_PRIOR = 30.0  # The linear map stays near the identity, as if so many texts had said so.
_PRIOR_SCALE = 0.7  # A usual cosine between a text's vector and its target, before the map.
# A direction is scaled by its variance to this power, so that a few do not decide every cosine.
_WHITENING_POWER = -0.1

# A target is drawn towards those of its neighbours that have these ranks, as far as they have over
# this cosine with it. Where many texts are alike, that makes their group tighter, which helps
# classifying and clustering. The very nearest are left out, so that paraphrases stay distinct.
_NEIGHBOUR_RANKS = range(5, 30)
_MIN_NEIGHBOUR_COSINE = 0.5
_NEIGHBOUR_WEIGHT = 2.0
_NEIGHBOURHOOD_TEXTS = 12_000  # Neighbours are sought among at most this many texts.
_QUERIES_AT_ONCE = 256

_GUESS_PRIOR = 1e-3  # For the ridge regression that stands in for the teacher's vectors of tokens.
_MAX_FITTED_ROWS = 30_000


class TeacherTask(Task):
    """Ranks the teacher's vector of each text above those of the batch's other texts."""

    default_epochs = 12
    default_rate = 0.25

    def __init__(self, sample: Sample, teacher: Teacher, dim: int) -> None:
        self.encoder = teacher.encoder
        self.dim = dim
        self._teacher = teacher
        # The table is shown only as much of a text as the teacher reads.
        bags = self.encoder.encode(sample.columns[0])
        self._bags = bags.keeping(bags.positions_in_bags() < teacher.max_text_tokens)

        # If time runs out, the corpus's own tokens should have been read, and then the commonest.
        # The others' ids roughly follow their frequency.
        _, counts = find_shared_rows(self._bags, self.encoder)
        self._token_order = np.argsort(-counts, kind="stable")
        # These two are filled in the order in which they are read. float16 halves a checkpoint.
        self._token_vectors = np.zeros((len(counts), teacher.dim), np.float16)
        self._text_vectors = np.zeros((sample.size, teacher.dim), np.float16)
        self._num_tokens_read = 0
        self._num_texts_read = 0
        self._targets = np.zeros((0, dim), np.float32)

    @property
    def num_records(self) -> int:
        return self._num_texts_read

    def state(self) -> Arrays:
        return {
            "token_vectors": self._token_vectors[: self._num_tokens_read],
            "text_vectors": self._text_vectors[: self._num_texts_read],
        }

    def load_state(self, state: Arrays) -> None:
        self._num_tokens_read = len(state["token_vectors"])
        self._num_texts_read = len(state["text_vectors"])
        self._token_vectors[: self._num_tokens_read] = state["token_vectors"]
        self._text_vectors[: self._num_texts_read] = state["text_vectors"]

    def prepare(self, deadline: float) -> Iterator[float]:
        # Work is counted in the tokens that go through the teacher.
        teacher = self._teacher
        block_work = _BATCHES_PER_THREAD * teacher.threads * teacher.batch_tokens
        work_per_token = 1 + teacher.tokens_around_text
        work_per_text = self._bags.sizes + teacher.tokens_around_text
        work_before_text = np.append(0, work_per_text.cumsum(dtype=np.int64))
        total_work = work_per_token * len(self._token_order) + work_before_text[-1]
        began = time.monotonic()

        while True:
            time_fraction = (time.monotonic() - began) / max(deadline - began, 1e-9)
            if self._is_vocabularys_turn(time_fraction):
                self._read_tokens(max(block_work // work_per_token, 1))
            elif self._is_texts_turn(time_fraction):
                end_work = work_before_text[self._num_texts_read] + block_work
                self._read_texts(min(work_before_text.searchsorted(end_work), len(work_per_text)))
            else:
                return
            work = work_per_token * self._num_tokens_read + work_before_text[self._num_texts_read]
            yield min(max(work / total_work, time_fraction), 1)

    def _is_vocabularys_turn(self, time_fraction: float) -> bool:
        if self._num_tokens_read == len(self._token_order):
            return False
        has_texts_left = self._num_texts_read < len(self._text_vectors)
        max_fraction = _VOCABULARY_TIME_FRACTION if has_texts_left else 1
        return self._num_tokens_read == 0 or time_fraction < max_fraction

    def _is_texts_turn(self, time_fraction: float) -> bool:
        has_texts_left = self._num_texts_read < len(self._text_vectors)
        return has_texts_left and (self._num_texts_read == 0 or time_fraction < 1)

    def _read_tokens(self, count: int) -> None:
        block = slice(self._num_tokens_read, self._num_tokens_read + count)
        texts = Bags.of_one_row_each(self._token_order[block])
        self._token_vectors[block] = unit_rows(self._teacher.embed(texts))
        self._num_tokens_read += len(texts.rows)

    def _read_texts(self, end: int) -> None:
        block = np.arange(self._num_texts_read, end)
        self._text_vectors[block] = unit_rows(self._teacher.embed(self._bags.select(block)))
        self._num_texts_read += len(block)

    def make_learner(self) -> TableLearner:
        training = np.arange(self.num_held_out, self.num_records)
        texts = self._bags.select(training)
        num_texts_with_row, counts = find_shared_rows(texts, self.encoder)
        token_vectors = self._all_token_vectors()
        token_vectors = unit_rows(token_vectors - token_vectors.mean(0))
        targets = self._text_vectors[: self.num_records].astype(np.float32)
        # The mean of a few texts is shrunk, since it would give them away.
        mean = targets[training].sum(0) / (len(training) + _MAP_PRIOR)
        targets = unit_rows(targets - _REMOVED_MEAN * mean)

        for block in np.array_split(training, math.ceil(len(training) / _NEIGHBOURHOOD_TEXTS)):
            targets[block] = _draw_towards_neighbours(targets[block])

        fitted = training[:_MAX_FITTED_ROWS]
        projection = _find_main_directions([targets[fitted], token_vectors], self.dim)
        table = token_vectors
        table *= _weigh_tokens(counts)[:, None]
        if self.encoder.unk_id is not None:
            table[self.encoder.unk_id] = 0
        linear_map = _fit_linear_map(embed_bags(self._bags.select(fitted), table), targets[fitted])
        table = table @ (linear_map @ projection)
        table /= row_norms(table).mean()
        self._targets = unit_rows(targets @ projection)
        return TableLearner(table, is_trainable=num_texts_with_row > 0)

    def _all_token_vectors(self) -> Floats:
        """Return each token's vector, by id. Those that the teacher had no time for are guessed.

        The guess is a linear function of the teacher's input vector for the token.
        """
        read_ids, unread_ids = np.split(self._token_order, [self._num_tokens_read])
        vectors = np.empty(self._token_vectors.shape, np.float32)
        vectors[read_ids] = self._token_vectors[: len(read_ids)]
        if len(unread_ids):
            inputs = unit_rows(self._teacher.input_vectors())
            fitted_ids = read_ids[-_MAX_FITTED_ROWS:]
            input_mean, output_mean = inputs[fitted_ids].mean(0), vectors[fitted_ids].mean(0)
            known = inputs[fitted_ids] - input_mean
            prior = _GUESS_PRIOR * len(known) * np.eye(known.shape[1], dtype=np.float32)
            weights = np.linalg.solve(known.T @ known + prior, known.T @ vectors[fitted_ids])
            vectors[unread_ids] = output_mean + (inputs[unread_ids] - input_mean) @ weights
        return vectors

    def learn(
        self, learner: TableLearner, batch: Integers, rate: float, random: np.random.Generator
    ) -> float:
        return learner.learn_targets(self._bags.select(batch), self._targets[batch], rate)

    def measure(self, table: Floats) -> float:
        """Return the correlation between the table's and the teacher's cosines, over all pairs."""
        held_out = np.arange(self.num_held_out)
        ours = embed_bags(self._bags.select(held_out), table)
        teachers = self._text_vectors[held_out].astype(np.float32)
        pairs = np.triu_indices(len(held_out), 1)
        cosines = np.stack([(ours @ ours.T)[pairs], (teachers @ teachers.T)[pairs]])
        first, second = unit_rows(cosines - cosines.mean(1, keepdims=True))
        return float(first @ second)


def _draw_towards_neighbours(targets: Floats) -> Floats:
    """Return each target plus a weighted mean of its neighbours, scaled to length 1."""
    if len(targets) <= _NEIGHBOURHOOD_TEXTS // 10:  # The neighbours would be too much of the whole.
        return targets
    result = targets.copy()
    num_nearest = 1 + _NEIGHBOUR_RANKS.stop  # A target is its own nearest.
    for first in range(0, len(targets), _QUERIES_AT_ONCE):
        block = slice(first, first + _QUERIES_AT_ONCE)
        distances = -targets[block] @ targets.T
        nearest = np.argpartition(distances, num_nearest)[:, :num_nearest]
        by_rank = np.argsort(np.take_along_axis(distances, nearest, 1))
        neighbours = np.take_along_axis(nearest, by_rank[:, 1 + _NEIGHBOUR_RANKS.start :], 1)
        cosines = -np.take_along_axis(distances, neighbours, 1)
        weights = (cosines - _MIN_NEIGHBOUR_COSINE).clip(min=0) / (1 - _MIN_NEIGHBOUR_COSINE)
        weighted_sums = np.einsum("tn,tnd->td", weights, targets[neighbours])
        result[block] += _NEIGHBOUR_WEIGHT / len(_NEIGHBOUR_RANKS) * weighted_sums
    return unit_rows(result)


def _weigh_tokens(counts: Integers) -> Floats:
    """Return a / (a + frequency) for each token, as in Arora et al.'s smooth inverse frequency.

    The frequency is half the corpus's, and half that which Zipf's law gives the token's id.
    """
    by_zipf = 1 / np.arange(2, len(counts) + 2)
    frequencies = (by_zipf / by_zipf.sum() + counts / max(counts.sum(), 1)) / 2
    weights: Floats = (_SMOOTHING / (_SMOOTHING + frequencies)).astype(np.float32)
    return weights


def _fit_linear_map(inputs: Floats, targets: Floats) -> Floats:
    """Return the matrix that takes the inputs nearest to the targets, by ridge regression."""
    prior = _MAP_PRIOR * np.eye(inputs.shape[1], dtype=np.float32)
    weights = np.linalg.solve(inputs.T @ inputs + prior, inputs.T @ targets + _PRIOR_SCALE * prior)
    return weights.astype(np.float32)


def _find_main_directions(sets: list[Floats], count: int) -> Floats:
    """Return, as scaled columns, the directions that keep the most of some sets of vectors.

    Each set weighs the same, except that one of very few vectors weighs less.
    """
    moments = sum(vectors.T @ vectors / (len(vectors) + _MAP_PRIOR) for vectors in sets)
    variances, directions = np.linalg.eigh(moments)  # by rising variance
    scales = np.maximum(variances, 1e-3 * variances.mean()) ** _WHITENING_POWER
    return np.ascontiguousarray((directions * scales)[:, ::-1][:, :count], np.float32)

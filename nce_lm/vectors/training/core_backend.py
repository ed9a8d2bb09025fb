"""Trains on a CPU, by running the compiled core's `WordModel` on several threads.

The threads update the same tables without locks, as word2vec's do. So only one thread gives the
same result twice. `core/vectors/word_learner.h` explains the arrays that are set up here.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats, Ids, aligned_zeros
from nce_lm.storage.tensors import Arrays
from nce_lm.vectors.training.backend import Backend, TrainingSetup
from nce_lm.vectors.training.sampling import Chunk

_CHUNKS_PER_THREAD = 8  # With small chunks, no thread waits long for another at the end of a step.

# The n-grams' rows are most of the memory traffic. So a frequent word has a *memo*: a recent copy
# of its bag's mean, and the updates that have yet to be passed on to the bag. The memo and the bag
# are synchronised once in a *period* of uses, which is as long as these two limits allow.
_MAX_MEMO_PERIOD = 16
_MIN_SYNCS_PER_EPOCH = 8
_ROWS_PER_MEMO = 2
_NO_MEMO = -1


class _Memos(NamedTuple):
    """Which words have memos, and the memos' settings."""

    indices: Ids  # (vocabulary,): each word's memo, or `_NO_MEMO`.
    periods: Ids  # (memos,)
    rate_factors: Floats  # (memos,): the mean factor of the rows in the word's bag.


class CoreBackend(Backend):
    """Learns from `core.BLOCK_WORDS` words at a time, with a chunk of text for each thread."""

    def __init__(self, setup: TrainingSetup, dim: int, threads: int) -> None:
        self.chunks_per_step = _CHUNKS_PER_THREAD * threads
        self._sampler = setup.sampler
        self._dim = dim
        self._threads = threads
        # The helpers in base/workers.py would start new threads for every step. These threads need
        # nothing that those provide, since they write no messages.
        self._pool = ThreadPoolExecutor(threads)

        self._input_factors, self._context_factors = setup.rate_factors(core.BLOCK_WORDS)
        self._inputs = _padded_table(len(self._input_factors), dim)
        self._contexts = _padded_table(len(self._context_factors), dim)
        memos = _plan_memos(setup, self._input_factors)
        self._memo_rows = _padded_table(_ROWS_PER_MEMO * len(memos.periods), dim)
        self._memo_uses_left = np.zeros(len(memos.periods), np.int32)

        objective = setup.objective
        self.word_model = core.WordModel(
            dim=dim,
            window=objective.window,
            draws_per_block=setup.sampler.draws_per_block,
            end_id=objective.end_id,
            is_cbow=objective.is_cbow,
            noise_ratio=float(objective.noise_ratio),
            max_step=setup.max_step,
            inputs=self._inputs,
            contexts=self._contexts,
            memos=self._memo_rows,
            input_rates=self._input_factors,
            context_rates=self._context_factors,
            memo_rates=memos.rate_factors,
            offsets=objective.offsets,
            bag_starts=objective.bags.starts,
            bag_rows=objective.bags.rows,
            memo_indices=memos.indices,
            memo_periods=memos.periods,
            memo_uses_left=self._memo_uses_left,
        )

    def learn(self, chunks: Sequence[Chunk], rate: float) -> float:
        def learn_chunk(chunk: Chunk) -> tuple[float, float]:
            words, noise = self._sampler.sample(chunk)
            return self.word_model.learn(words, noise, rate)

        losses, pair_weights = zip(*self._pool.map(learn_chunk, chunks), strict=True)
        return float(sum(losses) / max(sum(pair_weights), 1))

    def decay(self, amount: float) -> None:
        self._scale_rows(self._inputs, np.exp(-np.float32(amount) * self._input_factors))
        self._scale_rows(self._contexts, np.exp(-np.float32(amount) * self._context_factors))

    def tables(self) -> tuple[Floats, Floats]:
        return self._inputs[:, : self._dim], self._contexts[:, : self._dim]

    def load_tables(self, inputs: Floats, contexts: Floats) -> None:
        self._inputs[:, : self._dim] = inputs
        self._contexts[:, : self._dim] = contexts

    def state(self) -> Arrays:
        return {"memos": self._memo_rows, "uses_left": self._memo_uses_left}

    def _scale_rows(self, table: Floats, scales: Floats) -> None:
        """Multiply each row by its scale, with a range of rows for each thread."""

        def scale_range(rows: slice) -> None:
            with np.errstate(all="ignore"):  # The training loop reports divergence.
                table[rows] *= scales[rows, None]

        edges = np.linspace(0, len(table), self._threads + 1).astype(int)
        ranges = [slice(start, stop) for start, stop in pairwise(edges)]
        list(self._pool.map(scale_range, ranges))  # Listing the results waits for them.


def _plan_memos(setup: TrainingSetup, input_factors: Floats) -> _Memos:
    """Give a memo to each word that is frequent enough, and whose bag is larger than a memo."""
    bags = setup.objective.bags
    periods = (setup.sampler.kept_counts / _MIN_SYNCS_PER_EPOCH).clip(max=_MAX_MEMO_PERIOD)
    has_memo = (periods >= 2) & (bags.sizes > _ROWS_PER_MEMO)  # A period of 1 would save nothing.
    mean_factors = np.add.reduceat(input_factors[bags.rows], bags.starts[:-1]) / bags.sizes
    return _Memos(
        indices=np.where(has_memo, has_memo.cumsum() - 1, _NO_MEMO).astype(np.int32),
        periods=periods[has_memo].astype(np.int32),
        rate_factors=mean_factors[has_memo].astype(np.float32),
    )


def _padded_table(num_rows: int, dim: int) -> Floats:
    """Return a table of zeros whose rows are padded to whole cache lines, as the core needs."""
    padding = -dim % core.CACHE_LINE_FLOATS
    return aligned_zeros(num_rows, dim + padding)

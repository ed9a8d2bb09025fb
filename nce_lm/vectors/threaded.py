"""Runs the kernel on every core."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats, aligned_zeros
from nce_lm.storage.tensors import Arrays
from nce_lm.vectors.problem import Problem, Solver, Spans

# A word with n-grams is read from them, and they are changed, only once in so many uses, provided
# that this still happens so often in an epoch.
_LONGEST_PERIOD, _FEWEST_READINGS = 16, 8


class Threaded(Solver):
    def __init__(self, problem: Problem, dim: int, threads: int) -> None:
        self.pieces = 8 * threads  # small ones, so that no core waits long for another
        self._problem, self._dim, self._threads = problem, dim, threads
        self._pool, bags = ThreadPoolExecutor(threads), problem.bags
        self._rates = rates = problem.rates(core.BLOCK_WORDS)
        self._tables = [self._rows(len(factors)) for factors in rates]
        sizes = np.diff(bags.starts)
        periods = (problem.context_counts / _FEWEST_READINGS).clip(max=_LONGEST_PERIOD)
        has_memo = (periods >= 2) & (sizes > 2)
        memo_rates = (np.add.reduceat(rates[0][bags.rows], bags.starts[:-1]) / sizes)[has_memo]
        self._state: Arrays = {"memos": self._rows(2 * len(memo_rates))}
        self._state["uses_left"] = np.zeros(len(memo_rates), np.int32)
        self.learn = core.WordModel(
            **{x: getattr(problem, x) for x in ("window", "draws", "end_id", "is_cbow", "offsets")},
            **self._state,
            dim=dim,
            ratio=float(problem.ratio),
            inputs=self._tables[0],
            contexts=self._tables[1],
            input_rates=rates[0],
            context_rates=rates[1],
            bag_starts=bags.starts,
            bag_rows=bags.rows,
            memo_of=np.where(has_memo, has_memo.cumsum() - 1, -1).astype(np.int32),
            memo_rates=memo_rates.astype(np.float32),
            periods=periods[has_memo].astype(np.int32),
        ).learn

    def __call__(self, pieces: Sequence[Spans], rate: float) -> float:
        totals = self._pool.map(lambda x: self.learn(*self._problem.sample(*x), rate), pieces)
        loss, pairs = map(sum, zip(*totals, strict=True))
        return float(loss / max(pairs, 1))

    def shrink(self, amount: float) -> None:
        for table, rates in zip(self._tables, self._rates, strict=True):
            edges = np.linspace(0, len(table), self._threads + 1).astype(int)
            parts = (slice(*x) for x in pairwise(edges))
            [*self._pool.map(partial(_scale, table, np.exp(-np.float32(amount) * rates)), parts)]

    def tables(self) -> tuple[Floats, Floats]:
        return self._tables[0][:, : self._dim], self._tables[1][:, : self._dim]

    def load(self, inputs: Floats, contexts: Floats) -> None:
        self.tables()[0][:], self.tables()[1][:] = inputs, contexts

    def state(self) -> Arrays:
        return self._state

    def _rows(self, count: int) -> Floats:
        return aligned_zeros(count, self._dim + -self._dim % core.LINE)


def _scale(table: Floats, factors: Floats, rows: slice) -> None:
    with np.errstate(all="ignore"):  # the loop explains divergence
        table[rows] *= factors[rows, None]

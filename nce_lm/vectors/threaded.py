"""Runs the kernel on every core."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nce_lm.native.blocks import BLOCK_WORDS, LEARN, Piece, room_of
from nce_lm.native.building import EMBEDDER, machine_code, records_of
from nce_lm.native.layout import PANEL, aligned, cell_of, padded
from nce_lm.stored.tensors import Arrays
from nce_lm.vectors.problem import Matrix, Problem, Solver, Spans

# A word with n-grams is read from them, and they are changed, only once in so many uses, provided
# that this still happens so often in an epoch.
_LONGEST_PERIOD, _FEWEST_READINGS = 16, 8


class Threaded(Solver):
    def __init__(self, problem: Problem, dim: int, threads: int) -> None:
        self.pieces = 8 * threads  # small ones, so that no core waits long for another
        self._problem, self._dim, self._threads = problem, dim, threads
        self._pool, self._own = ThreadPoolExecutor(threads), threading.local()
        tables, window, bags = problem.tables, problem.window, problem.bags
        tables.dim, tables.width = dim, padded(dim)
        tables.is_cbow, tables.ratio = problem.is_cbow, problem.ratio
        self._rates = rates = problem.rates(BLOCK_WORDS)
        self._tables = [self._rows(len(factors)) for factors in rates]
        problem.lend(inputs=self._tables[0], contexts=self._tables[1], offsets=problem.offsets)
        problem.lend(input_rates=rates[0], context_rates=rates[1])
        problem.lend(bag_starts=bags.starts, bag_rows=bags.rows)

        # Both are indexed by a word's place less a row's number, which may be below zero.
        distances = np.abs(np.arange(-2 * window - PANEL, PANEL) + window)
        # The chance that word2vec's window, whose size is random, would reach that far.
        band = ((window + 1 - distances).clip(0) * (distances > 0) / window).astype(np.float32)
        diagonal = (np.arange(-PANEL, PANEL) == 0).astype(np.float32)
        problem.lend(band=band[-PANEL:], diagonal=diagonal[-PANEL:])

        sizes = np.diff(bags.starts)
        periods = (problem.context_counts / _FEWEST_READINGS).clip(max=_LONGEST_PERIOD)
        has_memo = (periods >= 2) & (sizes > 2)
        slots = np.where(has_memo, has_memo.cumsum() - 1, -1).astype(np.int32)
        memo_rates = (np.add.reduceat(rates[0][bags.rows], bags.starts[:-1]) / sizes)[has_memo]
        self._state: Arrays = {"memos": self._rows(2 * len(memo_rates))}
        self._state["uses_left"] = np.zeros(len(memo_rates), np.int32)
        problem.lend(slots=slots, memo_rates=memo_rates.astype(np.float32), **self._state)
        problem.lend(periods=periods[has_memo].astype(np.int32))

    def __call__(self, pieces: Sequence[Spans], rate: float) -> float:
        totals = self._pool.map(lambda x: self.learn(*self._problem.sample(*x), rate), pieces)
        loss, pairs = map(sum, zip(*totals, strict=True))
        return float(loss / max(pairs, 1))

    def learn(
        self, words: NDArray[np.int32], noise: NDArray[np.int32], rate: float
    ) -> tuple[float, float]:
        """Returns the loss and the pairs of a sample of the blocks."""
        problem, piece = self._problem, self._piece()
        ends = np.full(2 * BLOCK_WORDS + problem.window, problem.end_id, np.int32)
        text, noise = np.concatenate([ends, words, ends]), np.concatenate([noise, noise[-1:]])
        piece.words, piece.count = cell_of(text) + len(ends), len(words)
        piece.noise, piece.rate = cell_of(noise), rate
        machine_code(EMBEDDER)(*records_of(problem.tables, piece), LEARN)
        return piece.loss, piece.measured

    def shrink(self, amount: float) -> None:
        for table, rates in zip(self._tables, self._rates, strict=True):
            edges = np.linspace(0, len(table), self._threads + 1).astype(int)
            parts = (slice(*x) for x in pairwise(edges))
            [*self._pool.map(partial(_scale, table, np.exp(-np.float32(amount) * rates)), parts)]

    def tables(self) -> tuple[Matrix, Matrix]:
        return self._tables[0][:, : self._dim], self._tables[1][:, : self._dim]

    def load(self, inputs: Matrix, contexts: Matrix) -> None:
        self.tables()[0][:], self.tables()[1][:] = inputs, contexts

    def state(self) -> Arrays:
        return self._state

    def _rows(self, count: int) -> Matrix:
        """Each starts on a cache line, and is padded to fill its last."""
        width = padded(self._dim)
        return aligned(count * width).reshape(count, width)

    def _piece(self) -> Piece:
        """This thread's."""
        if not hasattr(self._own, "piece"):
            room = {name: aligned(size) for name, size in room_of(self._problem.tables).items()}
            self._own.room = room
            self._own.piece = Piece(**{name: cell_of(array) for name, array in room.items()})
        piece: Piece = self._own.piece
        return piece


def _scale(table: Matrix, factors: Matrix, rows: slice) -> None:
    with np.errstate(all="ignore"):  # the loop explains divergence
        table[rows] *= factors[rows, None]

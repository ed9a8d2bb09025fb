"""Runs the kernel on every core."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.nn.device import Runtime
from nce_lm.vectors import kernel
from nce_lm.vectors.problem import BLOCK_WORDS, Piece, Problem
from nce_lm.vectors.simd import as_rows, padded_zeros

_NOISE_USES = 4  # by blocks that lie far apart: drawing for each would take a tenth of the time


class Threaded:
    def __init__(self, problem: Problem, dim: int, runtime: Runtime) -> None:
        rates = problem.rates(BLOCK_WORDS)
        tables = [padded_zeros(len(factors), dim) for factors in rates]
        self.rates = [torch.from_numpy(factors[:, None]) for factors in rates]
        self.inputs, self.contexts = (torch.from_numpy(table[:, :dim]) for table in tables)
        self.pieces = 8 * runtime.threads  # small ones, so that no core waits long for another
        self._problem, self._dim, self._runtime = problem, dim, runtime
        self._pool = ThreadPoolExecutor(runtime.threads)
        self._model = kernel.Model(
            as_rows(tables[0]),
            as_rows(tables[1]),
            problem.bags.starts,
            problem.bags.rows,
            problem.offsets,
            rates[0],
            rates[1],
            problem.end_id,
            problem.is_cbow,
            problem.window,
            problem.ratio,
        )

    def __call__(self, pieces: Sequence[Piece], rate: float) -> Tensor:
        # The piece that compiles the kernel comes alone, and Ctrl-C reaches only this thread.
        work = partial(self._learn_piece, rate)
        totals = self._pool.map(work, pieces) if len(pieces) > 1 else map(work, pieces)
        loss, pairs = map(sum, zip(*totals, strict=True))
        return torch.tensor(loss / max(pairs, 1))

    def learn(
        self, words: NDArray[np.int32], noise: NDArray[np.int32], rate: float
    ) -> tuple[float, float]:
        around = BLOCK_WORDS + 2 * self._problem.window
        sizes = around, around, BLOCK_WORDS, noise.shape[1]
        scratch = kernel.Scratch(*(as_rows(padded_zeros(rows, self._dim)) for rows in sizes))
        totals: tuple[float, float] = kernel.learn(self._model, scratch, words, noise, rate)
        return totals

    def _learn_piece(self, rate: float, piece: Piece) -> tuple[float, float]:
        text, seed = piece
        words = text()
        blocks, draws = -(-len(words) // BLOCK_WORDS), self._problem.draws
        shape = min(blocks, max(blocks // _NOISE_USES, 64)), draws
        noise = self._problem.noise.draw(shape, self._runtime.generator(seed))
        return self.learn(words, np.resize(noise.int().numpy(), (blocks, draws)), rate)

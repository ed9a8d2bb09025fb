"""`vectors search`: finds the records that are nearest to each query, in flat memory."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.pipelines.embedding import EmbeddedBlock

_QUERIES_AT_ONCE = 256  # This bounds the memory of their cosines with a block.


class Match(NamedTuple):
    """A record that was found."""

    cosine: float
    file: str
    line: int  # Where the record starts, or its row in Parquet, counted from 1.
    text: str


def find_nearest(queries: Floats, blocks: Iterable[EmbeddedBlock], count: int) -> list[list[Match]]:
    """Return the `count` nearest records to each query, with the nearest first.

    Of records that are equally near, the earlier comes first. A vector of zeros is near nothing.
    """
    matches: list[list[Match]] = [[] for _ in queries]
    # The cosine that a record must beat to be among a query's matches.
    thresholds = np.where(queries.any(1), -np.inf, np.inf).astype(np.float32)
    for block in blocks:
        is_zero = ~block.vectors.any(1)
        for first in range(0, len(queries), _QUERIES_AT_ONCE):
            group = slice(first, first + _QUERIES_AT_ONCE)
            cosines = queries[group] @ block.vectors.T
            cosines[:, is_zero] = -np.inf
            for row in np.flatnonzero(cosines.max(1) > thresholds[group]).tolist():
                query = first + row
                candidates = matches[query] + _best_in_block(
                    block, cosines[row], thresholds[query], count
                )
                matches[query] = sorted(candidates, key=lambda match: -match.cosine)[:count]
                if len(matches[query]) == count:
                    thresholds[query] = matches[query][-1].cosine
    return matches


def _best_in_block(
    block: EmbeddedBlock, cosines: Floats, threshold: float, count: int
) -> list[Match]:
    indices = np.flatnonzero(cosines > threshold)
    indices = indices[np.argsort(-cosines[indices], kind="stable")[:count]]
    records = block.records
    return [
        Match(
            cosine=float(cosines[index]),
            file=records.source_name,
            line=records.line_numbers[index],
            text=" ".join(records.texts[index].decode().splitlines()),
        )
        for index in indices.tolist()
    ]


class SavedBlocks:
    """Blocks in a temporary file, for queries that come one after another."""

    def __init__(self, file: IO[bytes], num_blocks: int) -> None:
        self._file = file
        self._num_blocks = num_blocks

    def __iter__(self) -> Iterator[EmbeddedBlock]:
        self._file.seek(0)
        for _ in range(self._num_blocks):
            yield pickle.load(self._file)


@contextmanager
def save_blocks(blocks: Iterable[EmbeddedBlock]) -> Iterator[SavedBlocks]:
    """Yield the blocks in a form that can be gone through many times."""
    with tempfile.TemporaryFile() as file:
        num_blocks = 0
        for block in blocks:
            pickle.dump(block, file, pickle.HIGHEST_PROTOCOL)
            num_blocks += 1
        yield SavedBlocks(file, num_blocks)

"""Finds the lines that occur more than once, and writes the text without their surplus copies.

Most lines keep only their first occurrence. But a line such as "yes" recurs naturally, and should
keep its frequency. A line is taken to be natural if it is *simple*, with so few bits by
`byte_model.py` that it could have been written twice, or is one of the very commonest. It then
keeps its *natural count*: its count divided by the number of times that the corpus as a whole
repeats. If the whole corpus comes four times over, a natural line keeps a quarter of its
occurrences.

Lines are compared by a 64-bit *key*, which has a hash in its high bits and the line's length in its
low bits. The keys are in mapped files, since RAM may not hold them all.
"""

import tempfile
from collections.abc import Iterator
from itertools import chain, compress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Booleans, Integers
from nce_lm.base.progress import progress_task
from nce_lm.base.workers import batched_by_size, map_in_threads
from nce_lm.io.chunks import Chunk, split_chunks
from nce_lm.io.documents import CleanText, Span
from nce_lm.text.repeats.byte_model import MAX_COINCIDENCE_BITS, ByteModel

# A line is one of the very commonest if its natural count reaches both of these: a number, and a
# fraction of the number of distinct lines. A call centre's greeting is an example.
COMMON_LINE_MIN_COUNT = 10
COMMON_LINE_MIN_FRACTION = 0.05

_CHUNK_BYTES = 1 << 20
_KEYS_AT_ONCE = 1 << 20
_LENGTH_BITS = 12
_MAX_LENGTH = (1 << _LENGTH_BITS) - 1  # a longer line's key has this length


class LineCounts(NamedTuple):
    """How often the lines of a text occur."""

    line_keys: Integers  # the key of every line, in the order of the text
    repeated_keys: Integers  # the keys that occur more than once, in rising order
    repeated_counts: Integers  # how often each of those occurs
    num_distinct: int  # the number of distinct lines
    # How many times the corpus as a whole repeats: the distinct lines' median count, by bytes.
    typical_count: int
    repeated_fraction: float  # the fraction of the bytes that are in a line that has come before


def count_lines(text: CleanText, folder: Path | None, threads: int = 1) -> LineCounts:
    """Count the copies of each line, using temporary files in `folder`."""
    with progress_task("Finding repeats", text.size) as update:
        with tempfile.TemporaryFile(dir=folder) as file:  # the mapping outlives it
            for bytes_read, keys in _iterate_line_keys(text, threads):
                file.write(keys.data)
                update(bytes_read)
            file.flush()
            line_keys = np.memmap(file, np.int64, "r")
        return _count_keys(line_keys, folder)


def write_without_exact_copies(text: CleanText, counts: LineCounts, output: BinaryIO) -> CleanText:
    """Write the text to `output` with only the first occurrences of each line, and return it."""
    selector = _LineSelector(counts, ByteModel.fit(text))
    spans = []
    for document in text.documents():
        start = output.tell()
        for chunk, lines in _split_lines(document):
            is_kept = selector.select(chunk, lines)
            if is_kept.any():
                output.write(b"\n".join(compress(lines, is_kept)))
                if chunk.closes_line:
                    output.write(b"\n")
        if output.tell() > start:
            spans.append(Span(start, output.tell()))
    return CleanText(output, spans)


class _LineSelector:
    """Decides which lines stay. It must be shown every chunk of the text, in order."""

    def __init__(self, counts: LineCounts, byte_model: ByteModel) -> None:
        self._counts = counts
        self._byte_model = byte_model
        self._next_line = 0  # an index into `counts.line_keys`

        # These three arrays have an entry for each of `counts.repeated_keys`.
        self._natural_counts = np.maximum(np.rint(counts.repeated_counts / counts.typical_count), 1)
        min_common_count = max(
            COMMON_LINE_MIN_FRACTION * counts.num_distinct, COMMON_LINE_MIN_COUNT
        )
        self._is_common = self._natural_counts >= min_common_count
        self._counts_so_far = np.zeros(len(counts.repeated_keys), np.int64)

    def select(self, chunk: Chunk, lines: list[bytes]) -> Booleans:
        """Return whether each line of the next chunk stays.

        Nothing is counted until a line ends, so all the chunks of a long line get the same answer.
        """
        # Find the lines that occur more than once, and their indices in `repeated_keys`.
        repeated_keys = self._counts.repeated_keys
        keys = self._counts.line_keys[self._next_line : self._next_line + len(lines)]
        key_indices = repeated_keys.searchsorted(keys).clip(max=len(repeated_keys) - 1)
        repeated_lines = np.flatnonzero(repeated_keys[key_indices] == keys)
        key_indices = key_indices[repeated_lines]

        # A first occurrence always stays. A later one can stay only within the natural count.
        num_earlier = self._counts_so_far[key_indices] + _count_earlier_equals(key_indices)
        is_within_natural_count = num_earlier < self._natural_counts[key_indices]
        stays_for_certain = (num_earlier == 0) | (
            is_within_natural_count & self._is_common[key_indices]
        )
        is_kept = np.ones(len(lines), bool)
        is_kept[repeated_lines] = stays_for_certain

        # A line that is not common must also be simple. One that needs several chunks never is.
        if chunk.opens_line and chunk.closes_line:
            undecided = repeated_lines[is_within_natural_count & ~stays_for_certain]
            bits = self._byte_model.measure_lines([lines[index] for index in undecided])
            is_kept[undecided] = bits <= MAX_COINCIDENCE_BITS

        if chunk.closes_line:
            self._next_line += len(lines)
            np.add.at(self._counts_so_far, key_indices, 1)
        return is_kept


def _split_lines(document: Iterator[bytes]) -> Iterator[tuple[Chunk, list[bytes]]]:
    """Yield each chunk with its lines, without line breaks. A part of a long line is one item."""
    for chunk in split_chunks(document, _CHUNK_BYTES):
        lines = chunk.data.split(b"\n")
        if chunk.closes_line:
            lines.pop()  # the empty string after the last line break
        yield chunk, lines


def _iterate_line_keys(text: CleanText, threads: int) -> Iterator[tuple[int, Integers]]:
    """For each chunk in which lines end, yield the bytes read so far and those lines' keys."""
    chunks = (chunk for blocks in text.documents() for chunk in split_chunks(blocks, _CHUNK_BYTES))
    groups = batched_by_size(chunks, lambda chunk: len(chunk.data), _CHUNK_BYTES // 2)
    hashed_groups = map_in_threads(lambda group: list(map(_hash_chunk, group)), groups, threads)

    bytes_read = 0
    unfinished_hash = 0  # of the earlier chunks of a long line
    for chunk, hashes, lengths in chain.from_iterable(hashed_groups):
        bytes_read += len(chunk.data)
        if not chunk.opens_line:
            hashes[0] = xxhash.xxh3_64_intdigest(hashes[0].tobytes(), seed=unfinished_hash)
            lengths[0] = _MAX_LENGTH
        if chunk.closes_line:
            keys = (hashes.view(np.int64) << _LENGTH_BITS) | lengths.clip(max=_MAX_LENGTH)
            yield bytes_read, keys
        else:
            unfinished_hash = int(hashes[0])


def _hash_chunk(chunk: Chunk) -> tuple[Chunk, NDArray[np.uint64], Integers]:
    """Return the chunk, and its lines' hashes and lengths. A part of a long line is one item."""
    ends = core.find_line_ends(chunk.data) if chunk.closes_line else np.array([len(chunk.data)])
    return chunk, core.hash_lines(chunk.data, ends), np.diff(ends, prepend=0)


def _count_keys(line_keys: Integers, folder: Path | None) -> LineCounts:
    """Count equal keys by sorting a copy of them, and summarise the counts."""
    with tempfile.TemporaryFile(dir=folder) as file:  # the mapping outlives it
        file.write(line_keys.data)
        file.flush()
        sorted_keys = np.asarray(np.memmap(file, np.int64, "r+"))
    sorted_keys.sort()

    repeated_key_blocks = []
    repeated_count_blocks = []
    num_distinct = 0
    unrepeated_bytes = 0
    for keys, counts in _count_sorted(sorted_keys):
        is_repeated = counts > 1
        repeated_key_blocks.append(keys[is_repeated])
        repeated_count_blocks.append(counts[is_repeated])
        num_distinct += len(keys)
        unrepeated_bytes += _line_lengths(keys[~is_repeated]).sum()
    repeated_keys = np.concatenate(repeated_key_blocks)
    repeated_counts = np.concatenate(repeated_count_blocks)

    # The count and size of each distinct line. All those that occur once make up the first entry.
    counts = np.append(1, repeated_counts)
    sizes = np.append(unrepeated_bytes, _line_lengths(repeated_keys))
    total_bytes = counts @ sizes
    return LineCounts(
        line_keys=line_keys,
        repeated_keys=repeated_keys,
        repeated_counts=repeated_counts,
        num_distinct=num_distinct,
        typical_count=int(np.quantile(counts, 0.5, weights=sizes, method="inverted_cdf")),
        repeated_fraction=float(1 - sizes.sum() / total_bytes),
    )


def _count_sorted(sorted_keys: Integers) -> Iterator[tuple[Integers, Integers]]:
    """Yield the distinct keys and their counts, a block at a time. No key is in two blocks."""
    start = 0
    while start < len(sorted_keys):
        block = sorted_keys[start : start + _KEYS_AT_ONCE]
        # The block's last key may have further copies beyond the block.
        stop = int(sorted_keys.searchsorted(block[-1], "right"))
        run_starts = np.flatnonzero(np.append(True, block[1:] != block[:-1]))
        yield block[run_starts], np.diff(run_starts, append=stop - start)
        start = stop


def _line_lengths(keys: Integers) -> Integers:
    return keys & _MAX_LENGTH


def _count_earlier_equals(values: Integers) -> Integers:
    """Return how many equal values come before each. For [7, 3, 7, 7] that is [0, 0, 1, 2]."""
    order = values.argsort(kind="stable")
    sorted_values = values[order]
    num_earlier = np.empty_like(order)
    num_earlier[order] = np.arange(len(order)) - sorted_values.searchsorted(sorted_values)
    return num_earlier

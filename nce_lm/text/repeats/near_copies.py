"""Finds the lines that mostly copy earlier text, and writes the text without them.

The search itself is in the core. It cuts each line into overlapping runs of bytes, called
*shingles*, and picks a few of their hashes as MinHash does. A table of those hashes says where the
line may have come before. The line is then compared with the text at that offset, so a collision or
a common phrase drops nothing. The first line of each group stays. The search finds about 95% of the
near copies.

A very long line is judged in parts, so it can lose some of its text and keep the rest.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm import core
from nce_lm.base.arrays import Array, Integers
from nce_lm.base.progress import progress_task
from nce_lm.base.workers import batched_by_size, map_in_threads
from nce_lm.io.documents import CleanText, Span
from nce_lm.text.repeats.byte_model import MAX_COINCIDENCE_BITS, ByteModel

# A line is a near copy if it shares this fraction of its bytes with earlier text, and what it
# shares is too much to be a coincidence.
MIN_COPIED_FRACTION = 0.6

# The information in a shingle that is looked up in the table, and in one that is compared.
_LOOKUP_SHINGLE_BITS = 64
_COMPARED_SHINGLE_BITS = 28
# This floor keeps the shingles of a very predictable text from becoming too long.
_MIN_BITS_PER_BYTE = 0.5

# The table of hashes has slots for each distinct line, and more for the parts of long lines.
_SLOTS_PER_LINE = 8
_BYTES_PER_EXTRA_SLOT = 32
_MAX_SLOTS = 1 << 27  # A table of this size (1 GB) remembers about the latest 2 GB of text.
# A larger table is a mapped file, since RAM may not hold it. A file's pages are slower to fill.
_MAX_SLOTS_IN_RAM = 1 << 24

_BLOCK_BYTES = 1 << 20
_OFFSET_PAIR_BYTES = 16  # a copy's start and end, as two int64s
_LINE_BREAK = ord("\n")


class SearchedBlock(NamedTuple):
    """About a megabyte of one document, and how many near copies were found there."""

    span: Span  # in the text's file
    num_copies: int
    copied_bytes: int


# Some blocks that go to a thread together, each with its search.
_Searches = list[tuple[Span, core.NearCopySearch]]


def find_near_copies(
    text: CleanText,
    num_distinct_lines: int,
    offsets_file: BinaryIO,
    folder: Path | None,
    threads: int,
) -> list[SearchedBlock]:
    """Search the whole text, and return its blocks in order.

    The offsets at which each copy starts and ends are written to `offsets_file`, since RAM may not
    hold them all.
    """
    blocks = []
    bytes_searched = 0
    with progress_task("Finding near copies", text.size) as update:
        for span, copies in _search_blocks(text, num_distinct_lines, folder, threads):
            offsets_file.write(copies.data)
            copied_bytes = int(np.diff(copies).sum())
            blocks.append(SearchedBlock(span, len(copies), copied_bytes))
            bytes_searched += _size_of(span)
            update(bytes_searched)
    return blocks


def write_without_near_copies(
    text: CleanText, blocks: list[SearchedBlock], offsets_file: BinaryIO, output: BinaryIO
) -> CleanText:
    """Write the text to `output` without what `find_near_copies` found, and return it."""
    document_starts = {span.start for span in text.spans}
    boundaries = []  # of the documents in the output
    is_inside_line = False  # whether the output so far ends in the middle of a line
    offsets_file.seek(0)
    for block in blocks:
        block_start, block_end = block.span
        if block_start in document_starts:
            boundaries.append(output.tell())
        data = text.read(block_start, block_end - block_start)
        offsets = np.frombuffer(offsets_file.read(block.num_copies * _OFFSET_PAIR_BYTES), np.int64)

        # These offsets cut the block into spans that are kept and dropped by turns.
        cuts = [0, *(offsets - block_start).tolist(), len(data)]
        for index, (start, end) in enumerate(pairwise(cuts)):
            if start >= end:
                continue
            is_kept = index % 2 == 0
            ends_line = data[end - 1] == _LINE_BREAK
            if is_kept:
                output.write(data[start:end])
                is_inside_line = not ends_line
            elif is_inside_line and ends_line:
                # A long line has lost its end. A line break replaces the space that was left last.
                output.seek(-1, os.SEEK_CUR)
                output.write(b"\n")
                is_inside_line = False
    boundaries.append(output.tell())
    spans = [Span(start, end) for start, end in pairwise(boundaries) if start < end]
    return CleanText(output, spans)


def _search_blocks(
    text: CleanText, num_distinct_lines: int, folder: Path | None, threads: int
) -> Iterator[tuple[Span, Integers]]:
    """Yield each block of each document, with the start and end of its near copies: [copies, 2]."""
    # The core takes three lengths in bytes: the two kinds of shingle, and the least that a line
    # must share with earlier text to be no coincidence.
    bits = np.array([_LOOKUP_SHINGLE_BITS, _COMPARED_SHINGLE_BITS, MAX_COINCIDENCE_BITS])
    bits_per_byte = max(ByteModel.fit(text).mean_bits_per_byte, _MIN_BITS_PER_BYTE)
    lengths = np.ceil(bits / bits_per_byte).astype(np.int64)

    text.file.flush()
    data = np.asarray(np.memmap(text.file, np.uint8, "r"))
    num_slots = _SLOTS_PER_LINE * num_distinct_lines + text.size // _BYTES_PER_EXTRA_SLOT
    table = _make_table(min(num_slots, _MAX_SLOTS), folder)

    def find_anchors(blocks: list[Span]) -> _Searches:
        # The text ends with the block, so that a line cannot run on into the next document.
        return [
            (block, core.NearCopySearch(data[: block.end], *block, lengths)) for block in blocks
        ]

    def record_anchors(searches: _Searches) -> _Searches:
        for _, search in searches:
            search.record_anchors(table)
        return searches

    def compare(searches: _Searches) -> list[tuple[Span, Integers]]:
        return [
            (block, search.find_copies(MIN_COPIED_FRACTION).reshape(-1, 2))
            for block, search in searches
        ]

    groups = batched_by_size(_cut_into_blocks(data, text.spans), _size_of, _BLOCK_BYTES // 2)
    with_anchors = map_in_threads(find_anchors, groups, threads)
    recorded = map(record_anchors, with_anchors)  # Only this stage must take the blocks in order.
    for results in map_in_threads(compare, recorded, threads):
        yield from results


def _make_table(num_slots: int, folder: Path | None) -> NDArray[np.uint64]:
    if num_slots <= _MAX_SLOTS_IN_RAM:
        return np.zeros(num_slots, np.uint64)
    with tempfile.TemporaryFile(dir=folder) as file:  # The mapping outlives it.
        return np.memmap(file, np.uint64, "w+", shape=num_slots)


def _cut_into_blocks(data: Array, documents: Iterable[Span]) -> Iterator[Span]:
    """Yield the blocks of each document. A block ends with a line, or with a long line's part."""
    for start, document_end in documents:
        while start < document_end:
            min_end = min(start + _BLOCK_BYTES, document_end)
            end = core.find_block_end(data[:document_end], start, min_end)
            yield Span(start, end)
            start = end


def _size_of(span: Span) -> int:
    return span.end - span.start

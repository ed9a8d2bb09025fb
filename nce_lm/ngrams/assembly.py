"""Builds a trie from n-grams that come in order."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.evidence import NONE, Counts, Ngrams, Numbers
from nce_lm.ngrams.packing import Packer
from nce_lm.ngrams.trie import COLUMNS, Trie, word_width
from nce_lm.workers import compiled


def as_trie(counts: Counts, folder: Path | None = None) -> Trie:
    if isinstance(counts, Trie):
        return counts
    return build_trie(counts.listed(), counts.floors, counts.size, counts.end_id, folder)


def build_trie(
    listed: Iterable[Ngrams],
    floors: Numbers,
    size: int,
    end_id: int,
    folder: Path | None = None,
    *,
    counts_prefixes: bool = False,
) -> Trie:
    """In bounded memory, by way of files in that folder. With `counts_prefixes`, an n-gram's count
    is added to those of its prefixes too, which then need not be listed.
    """
    order = len(floors) - 1
    last, (sizes, sums) = np.full(order, NONE, np.int32), np.zeros((2, order + 1), np.int64)
    roots = np.zeros((2, size + 1), np.int64)
    with ExitStack() as stack:
        widths = word_width(size), 0, 0
        packers = [[Packer(stack, folder, width) for width in widths] for _ in range(order)]

        def add(level: int, *columns: Numbers) -> None:
            for packer, column in zip(packers[level], columns, strict=True):
                packer.add(column)

        for words, counts in listed:
            before, nodes = sizes.copy(), np.empty((order, 3, len(counts)), np.int64)
            _add_nodes(words, counts, counts_prefixes, last, sizes, sums, roots, nodes)
            for level in range(1, order):
                add(level, *nodes[level, :, : sizes[level] - before[level]])
        sizes[0] = size
        add(0, sizes[:0], *roots.cumsum(1))
        for level in range(1, order):  # where the last n-gram's followers and count end
            add(level, *np.array([[0], [sizes[level + 1]], [sums[level] - sizes[level]]]))
        arrays = {
            f"{level}.{name}": array
            for level, row in enumerate(packers)
            for name, array in zip(COLUMNS, (x for p in row for x in p.finish()), strict=True)
        }
    facts = {"sizes": sizes[:order], "floors": floors, "is_whole": np.array([counts_prefixes], int)}
    return Trie(arrays | facts, end_id)


@compiled
def _add_nodes(
    words: NDArray[np.int32],
    counts: Numbers,
    counts_prefixes: bool,
    last: NDArray[np.int32],
    sizes: Numbers,
    sums: Numbers,
    roots: Numbers,
    nodes: Numbers,
) -> None:
    """Writes each level's new entries to `nodes`. `last` is the n-gram before, `sizes` and `sums`
    are each level's so far, and `roots` has each word's followers and count, at its id plus one.
    """
    order, before = len(words), sizes.copy()
    for index in range(len(counts)):
        root = words[0, index]
        is_new, last[0] = root != last[0], root
        if counts_prefixes or words[1, index] == NONE:
            roots[1, root + 1] += counts[index]
        for level in range(1, order):
            word = words[level, index]
            is_new, last[level] = is_new or word != last[level], word
            if word == NONE:
                break
            if is_new:
                at = sizes[level] - before[level]
                nodes[level, 0, at], nodes[level, 1, at] = word, sizes[level + 1]
                nodes[level, 2, at] = sums[level] - sizes[level]
                sizes[level] += 1
                roots[0, root + 1] += level == 1
            if counts_prefixes or level + 1 == order or words[level + 1, index] == NONE:
                sums[level] += counts[index]

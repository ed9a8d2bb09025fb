"""Counts as a trie of packed columns, at under four bytes for each n-gram.

Level k holds the n-grams of k + 1 words in dictionary order, so the words that follow a context lie
side by side in the next level. Level 0 has every word of the vocabulary, at its id. The columns are
  words   each n-gram's last word
  firsts  where its followers start in the next level
  sums    the running sum of the counts, so that one subtraction gives a count or a context's
          total. Above level 0, each count goes in less one, since most are 1.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.evidence import NONE, Counts, Found, Ngrams, Numbers
from nce_lm.ngrams.packing import Packer, prefetch, prefetch_fixed, read, read_fixed
from nce_lm.stored.tensors import Arrays
from nce_lm.workers import compiled, inlined

# Compiled code sees a trie as a row of these for each level, and then the columns' addresses.
SIZE, BEFORE, WIDTH, WORDS, FIRSTS, SUMS = 0, 1, 2, 4, 5, 7
_COLUMNS = [f"{name}.{part}" for name in ("words", "firsts", "sums") for part in ("heads", "bits")]
TIMES, TOTAL, KINDS, PRUNED, LENGTH, CONTEXT, NGRAM, FIELDS = range(8)  # of a `Found`
_TOKENS_AT_ONCE = 128  # whose searches take turns, so that their waits for memory overlap
_LISTED_AT_ONCE = 1 << 18


class Trie(Counts):
    def __init__(self, arrays: Arrays, end_id: int) -> None:
        self.arrays, self.end_id, self.floors = arrays, end_id, arrays["floors"]
        self.sizes: list[int] = arrays["sizes"].tolist()
        self.order, self.size, self.ngrams = len(self.sizes), self.sizes[0], sum(self.sizes[1:])
        self.levels = np.array(
            [
                [size, sum(self.sizes[:level]), _word_width(self.size)]
                + [arrays[f"{level}.{column}"].ctypes.data for column in _COLUMNS]
                for level, size in enumerate(self.sizes)
            ]
        )

    @property
    def byte_count(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def look_up(self, ids: NDArray[np.int32]) -> Found:
        found = np.empty((len(ids) + 1, self.order - 1, FIELDS), np.int64)
        look_up(self.levels, np.append(self.end_id, ids).astype(np.int32), self.end_id, found)
        return Found(*found[1:].T)

    def followers(self, context: int) -> tuple[Numbers, Numbers]:
        level = int(self.levels[:, BEFORE].searchsorted(context, "right")) - 1
        words, counts = _followers(self.levels, level, context - self.levels[level, BEFORE])
        return words, counts

    def listed(self) -> Iterator[Ngrams]:
        return (ngrams for ngrams, _ in self.numbered())

    def pairs(self) -> tuple[Numbers, Numbers]:
        """Each bigram as its first word · V + its second, and its count."""
        words, counts = (
            np.concatenate(x, -1) for x in zip(*(x for x, _ in self.numbered(2)), strict=True)
        )
        is_pair = words[1] != NONE
        return (words[0].astype(np.int64) * self.size + words[1])[is_pair], counts[is_pair]

    def numbered(self, order: int | None = None) -> Iterator[tuple[Ngrams, Numbers]]:
        """Those of up to that many words, each with its number: the shortest have the lowest."""
        levels = self.levels[:order]
        cursors = np.zeros(len(levels), np.int64)
        while cursors.sum() < levels[:, SIZE].sum():
            count = min(levels[:, SIZE].sum() - cursors.sum(), _LISTED_AT_ONCE)
            words = np.full((len(levels), count), NONE, np.int32)
            counts, numbers = np.empty((2, count), np.int64)
            _list(levels, cursors, words, counts, numbers)
            yield Ngrams(words, counts), numbers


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
        widths = _word_width(size), 0, 0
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
            for name, array in zip(_COLUMNS, (x for p in row for x in p.finish()), strict=True)
        }
    return Trie(arrays | {"sizes": sizes[:order], "floors": floors}, end_id)


def _word_width(size: int) -> int:
    return max(size - 1, 1).bit_length()


@inlined
def word_at(levels: Numbers, level: int, node: int) -> int:
    word: int = read_fixed(levels[level, WORDS], levels[level, WIDTH], node)
    return word


@inlined
def span_of(levels: Numbers, level: int, column: int, first: int, last: int) -> tuple[int, int]:
    """Two numbers of a column."""
    heads, bits = levels[level, column], levels[level, column + 1]
    return read(heads, bits, first), read(heads, bits, last)


@inlined
def total_of(levels: Numbers, level: int, first: int, last: int) -> int:
    """Of the counts of the nodes from `first` up to `last`."""
    low, high = span_of(levels, level, SUMS, first, last)
    total: int = high - low + (last - first) * (level > 0)
    return total


@compiled()
def look_up(levels: Numbers, ids: NDArray[np.int32], end_id: int, found: Numbers) -> None:
    """Fills `found`, [tokens, order - 1, FIELDS], for all but the first token. That one must be
    the end of a line, or have been filled before.
    """
    scratch = np.empty((3, _TOKENS_AT_ONCE), np.int64)
    for start in range(1, len(ids), _TOKENS_AT_ONCE):
        some = slice(start - 1, start + _TOKENS_AT_ONCE)
        for level in range(len(levels) - 1):
            _look_up_level(levels, level, ids[some], end_id, found[some], scratch)


@inlined
def _look_up_level(
    levels: Numbers,
    level: int,
    ids: NDArray[np.int32],
    end_id: int,
    found: Numbers,
    scratch: Numbers,
) -> None:
    """For contexts of that level. Each loop asks for the memory that the next one reads."""
    own, below = levels[level], levels[level + 1]
    firsts, sums = (own[FIRSTS], own[FIRSTS + 1]), (below[SUMS], below[SUMS + 1])
    words, before, width = below[WORDS], own[BEFORE], below[WIDTH]
    tokens, lows, sizes = scratch[0], scratch[1], scratch[2]  # of the searches that go on
    count = 0
    for at in range(len(ids) - 1):
        cell, context, length = found[at + 1, level], ids[at], 1
        if level:
            is_cut = (context == end_id) | (found[at, level - 1, LENGTH] < level)
            context, length = (NONE, 0) if is_cut else (found[at, level - 1, NGRAM], level + 1)
        cell[TIMES], cell[TOTAL], cell[KINDS], cell[PRUNED] = 0, 0, 0, 0
        cell[LENGTH], cell[CONTEXT], cell[NGRAM], tokens[count] = length, context, NONE, at + 1
        count += context != NONE
    for i in range(count):
        prefetch(*firsts, found[tokens[i], level, CONTEXT] - before)
    for i in range(count):
        cell = found[tokens[i], level]
        low, high = read(*firsts, cell[CONTEXT] - before), read(*firsts, cell[CONTEXT] - before + 1)
        # A context's words are distinct, so a word is no further in than its id.
        lows[i], sizes[i], cell[KINDS] = low, min(high - low, ids[tokens[i]] + 1), high - low
        prefetch_fixed(words, width, low + (sizes[i] >> 1))
    for i in range(count):
        prefetch(*sums, lows[i])
        prefetch(*sums, lows[i] + found[tokens[i], level, KINDS])
    for i in range(count):
        at, cell = tokens[i], found[tokens[i], level]
        cell[TOTAL] = read(*sums, lows[i] + cell[KINDS]) - read(*sums, lows[i]) + cell[KINDS]
        occurrences = found[at - 1, level - 1, TIMES]
        if not level:
            occurrences = total_of(levels, 0, cell[CONTEXT], cell[CONTEXT] + 1)
        cell[PRUNED] = max(occurrences - cell[TOTAL], 0)
    while count:
        searches, count = count, 0
        for i in range(searches):
            at, low, size = tokens[i], lows[i], sizes[i]
            middle = low + (size >> 1)
            difference = ids[at] - read_fixed(words, width, middle)
            # With no branch: the masks are all ones, or zero.
            is_above, is_there = -difference >> 63, -((difference == 0) & (size > 0))
            found[at, level, NGRAM] = middle | ~is_there
            low += (middle + 1 - low) & is_above
            size = (size + is_above) >> 1
            tokens[count], lows[count], sizes[count] = at, low, size
            prefetch_fixed(words, width, low + (size >> 1))
            count += (size > 0) & (difference != 0)
    for at in range(len(ids) - 1):
        tokens[count] = at + 1
        count += found[at + 1, level, NGRAM] != NONE
    for i in range(count):
        prefetch(*sums, found[tokens[i], level, NGRAM])
    for i in range(count):
        cell = found[tokens[i], level]
        cell[TIMES] = read(*sums, cell[NGRAM] + 1) - read(*sums, cell[NGRAM]) + 1
        cell[NGRAM] += below[BEFORE]
    for at in range(len(ids) - 1):
        if not found[at + 1, level, LENGTH]:  # the shorter context reached its line's start
            for field in range(FIELDS):
                found[at + 1, level, field] = found[at + 1, level - 1, field]


@compiled()
def _followers(levels: Numbers, level: int, node: int) -> Numbers:
    first, last = span_of(levels, level, FIRSTS, node, node + 1)
    followers = np.empty((2, last - first), np.int64)
    for at in range(first, last):
        followers[0, at - first] = word_at(levels, level + 1, at)
        followers[1, at - first] = total_of(levels, level + 1, at, at + 1)
    return followers


@compiled()
def _list(
    levels: Numbers, cursors: Numbers, words: NDArray[np.int32], counts: Numbers, numbers: Numbers
) -> None:
    """Goes on from `cursors`, the next node of each level."""
    # The latest node of each level: its word, and where its followers end.
    path, ends = np.empty((2, len(levels)), np.int64)
    for level in range(len(levels)):
        node = max(cursors[level] - 1, 0)
        path[level] = word_at(levels, level, node) if level else node
        ends[level] = span_of(levels, level, FIRSTS, node, cursors[level])[1]
    for index in range(len(counts)):
        level = len(levels) - 1
        while level and cursors[level] == ends[level - 1]:
            level -= 1
        node = cursors[level]
        cursors[level] += 1
        path[level] = word_at(levels, level, node) if level else node
        ends[level] = span_of(levels, level, FIRSTS, node, node + 1)[1]
        for place in range(level + 1):
            words[place, index] = path[place]
        counts[index] = total_of(levels, level, node, node + 1)
        numbers[index] = node + levels[level, BEFORE]


@compiled()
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

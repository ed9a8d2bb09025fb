"""Reads a trie in compiled code: a text's n-grams, a context's followers, or all in order."""

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.evidence import NONE, Numbers
from nce_lm.ngrams.packing import prefetch, prefetch_fixed, read, read_fixed
from nce_lm.ngrams.trie import BEFORE, FIRSTS, SUMS, WIDTH, WORDS
from nce_lm.workers import compiled, inlined

TIMES, TOTAL, KINDS, PRUNED, LENGTH, CONTEXT, NGRAM, FIELDS = range(8)  # of a `Found`
_TOKENS_AT_ONCE = 128  # whose searches take turns, so that their waits for memory overlap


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
        look_up_some(levels, ids[some], end_id, found[some], scratch)


@inlined
def look_up_some(
    levels: Numbers, ids: NDArray[np.int32], end_id: int, found: Numbers, scratch: Numbers
) -> None:
    """The same for a few, with three rows of scratch as long as they are."""
    for level in range(len(levels) - 1):
        _look_up_level(levels, level, ids, end_id, found, scratch)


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
def followers(levels: Numbers, level: int, node: int) -> Numbers:
    first, last = span_of(levels, level, FIRSTS, node, node + 1)
    followers = np.empty((2, last - first), np.int64)
    for at in range(first, last):
        followers[0, at - first] = word_at(levels, level + 1, at)
        followers[1, at - first] = total_of(levels, level + 1, at, at + 1)
    return followers


@compiled()
def list_ngrams(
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

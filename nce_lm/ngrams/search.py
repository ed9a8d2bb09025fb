"""Reads a trie in compiled code: a text's n-grams, a context's followers, or all in order."""

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.evidence import NONE, Numbers
from nce_lm.ngrams.packing import (
    bit_length,
    prefetch,
    prefetch_fixed,
    prefetch_head,
    read,
    read_fixed,
    read_step,
    sign_mask,
)
from nce_lm.ngrams.trie import BEFORE, FIRSTS, IS_WHOLE, SIZE, SUMS, WIDTH, WORDS
from nce_lm.workers import compiled, inlined

TIMES, TOTAL, KINDS, PRUNED, LENGTH, CONTEXT, NGRAM, FIELDS = range(8)  # of a `Found`
SCRATCH_ROWS = 8
_FEW_SEARCHES = 24  # leave the memory idle
_TOKENS_AT_ONCE = 256  # whose searches take turns, so that their waits for memory overlap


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


@compiled
def look_up(levels: Numbers, ids: NDArray[np.int32], end_id: int, found: Numbers) -> None:
    """Fills `found`, [tokens, order - 1, FIELDS], for all but the first token. That one must be
    the end of a line, or have been filled before.
    """
    scratch = np.empty((SCRATCH_ROWS, _TOKENS_AT_ONCE), np.int64)
    for start in range(1, len(ids), _TOKENS_AT_ONCE):
        some = slice(start - 1, start + _TOKENS_AT_ONCE)
        look_up_some(levels, ids[some], end_id, found[some], scratch)


@inlined
def look_up_some(
    levels: Numbers, ids: NDArray[np.int32], end_id: int, found: Numbers, scratch: Numbers
) -> None:
    """The same for a few, with rows of scratch that are as long as they are, and at least 64."""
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
    """For contexts of that level. Each loop asks for the memory that the next one reads, and none
    branches on what it has read.
    """
    own, below, tokens = levels[level], levels[level + 1], scratch[0]
    firsts, sums = (own[FIRSTS], own[FIRSTS + 1]), (below[SUMS], below[SUMS + 1])
    before, lows, count = own[BEFORE], scratch[1], 0
    for at in range(len(ids) - 1):
        cell, context, length = found[at + 1, level], ids[at], 1
        if level:
            is_cut = (context == end_id) | (found[at, level - 1, LENGTH] < level)
            context, length = (NONE, 0) if is_cut else (found[at, level - 1, NGRAM], level + 1)
        cell[TIMES], cell[TOTAL], cell[KINDS], cell[PRUNED] = 0, 0, 0, 0
        cell[LENGTH], cell[CONTEXT], cell[NGRAM], tokens[count] = length, context, NONE, at + 1
        count += context != NONE
    for i in range(0 if level else count):
        prefetch(*firsts, ids[tokens[i] - 1])
        prefetch(own[SUMS], own[SUMS + 1], ids[tokens[i] - 1])
    for i in range(count):
        at, cell = tokens[i], found[tokens[i], level]
        low, kinds = read_step(*firsts, cell[CONTEXT] - before)
        lows[i] = low = min(low, below[SIZE])  # whatever a file says
        cell[KINDS] = max(min(kinds, below[SIZE] - low), 0)
        if level:
            cell[TOTAL] = found[at - 1, level - 1, TIMES]
        else:
            cell[TOTAL] = read_step(own[SUMS], own[SUMS + 1], cell[CONTEXT])[1]
    if not own[IS_WHOLE]:
        for i in range(count):
            prefetch(*sums, lows[i])
            prefetch(*sums, lows[i] + found[tokens[i], level, KINDS])
        for i in range(count):
            cell = found[tokens[i], level]
            total = read(*sums, lows[i] + cell[KINDS]) - read(*sums, lows[i]) + cell[KINDS]
            cell[TOTAL], cell[PRUNED] = total, max(cell[TOTAL] - total, 0)
    unread = _search(below, level, ids, found, count, scratch)
    for i in range(unread):
        prefetch(*sums, found[tokens[i], level, NGRAM] - below[BEFORE])
    for at in range(len(ids) if level + 2 < len(levels) else 0):  # for the next level
        node = max(found[at, level, NGRAM] - below[BEFORE], 0) if at else 0
        prefetch(below[FIRSTS], below[FIRSTS + 1], node)
    for i in range(unread):
        cell = found[tokens[i], level]
        cell[TIMES] = read_step(*sums, cell[NGRAM] - below[BEFORE])[1] + 1
    for at in range(len(ids) - 1):
        if not found[at + 1, level, LENGTH]:  # the shorter context reached its line's start
            for field in range(FIELDS):
                found[at + 1, level, field] = found[at + 1, level - 1, field]


@inlined
def _search(
    below: Numbers, level: int, ids: NDArray[np.int32], found: Numbers, count: int, scratch: Numbers
) -> int:
    """Looks for each listed token among its context's followers. Lists those that were found and
    whose counts have yet to be read, and returns how many they are.

    The searches halve their steps together, and each joins in when the step is short enough.
    """
    tokens, lows, lengths, starts = scratch[0], scratch[1], scratch[2], scratch[3]
    places, nodes, strides, wanted = scratch[4], scratch[5], scratch[6], scratch[7]
    words, width = below[WORDS], below[WIDTH]
    longest = 0
    for i in range(count):  # a context's words are distinct, so a word is no further in than its id
        lengths[i] = min(found[tokens[i], level, KINDS] - 1, ids[tokens[i]])
        longest = max(longest, lengths[i])
    most = bit_length(longest)
    for steps in range(most + 1):
        starts[steps] = 0
    for i in range(count):
        starts[bit_length(max(lengths[i], 0))] += 1
    longer = 0
    for steps in range(most, -1, -1):
        starts[steps], longer = longer, longer + starts[steps]
    for i in range(count):
        steps = bit_length(max(lengths[i], 0))
        at, starts[steps] = starts[steps], starts[steps] + 1
        places[at], wanted[at] = tokens[i], ids[tokens[i]]
        # After a first stride of its own, what is left is a power of two.
        nodes[at], strides[at] = lows[i], lengths[i] + 1 - (1 << steps >> 1)
        prefetch_fixed(words, width, lows[i] + strides[at])
    for steps in range(most, 0, -1):
        following = 1 << steps >> 2
        if starts[steps] < _FEW_SEARCHES and following * width > 256:  # both ways, a step ahead
            for i in range(starts[steps]):
                prefetch_fixed(words, width, nodes[i] + following)
                prefetch_fixed(words, width, nodes[i] + strides[i] + following)
        for i in range(starts[steps]):
            is_beyond = sign_mask(wanted[i] - read_fixed(words, width, nodes[i] + strides[i]))
            nodes[i] = node = nodes[i] + (strides[i] & ~is_beyond)
            strides[i] = following
            prefetch_fixed(words, width, node + following)
    unread = 0
    for i in range(count):
        cell, node = found[places[i], level], nodes[i]
        is_there = sign_mask((read_fixed(words, width, node) ^ wanted[i]) - 1 & -cell[KINDS])
        # The only follower has the whole total, and followers with no repeats have 1 each.
        is_plain = (cell[KINDS] == 1) | (cell[KINDS] == cell[TOTAL])
        cell[NGRAM] = node + below[BEFORE] | ~is_there
        cell[TIMES], tokens[unread] = cell[TOTAL] - cell[KINDS] + 1 & is_there, places[i]
        unread += is_there & 1 - is_plain
        prefetch_head(below[SUMS], node & is_there & is_plain - 1)
        prefetch_head(below[FIRSTS], node & is_there if level + 1 < found.shape[1] else 0)
    return unread


@compiled
def followers(levels: Numbers, level: int, node: int) -> Numbers:
    first, last = span_of(levels, level, FIRSTS, node, node + 1)
    last = max(min(last, levels[level + 1, SIZE]), first)
    followers = np.empty((2, last - first), np.int64)
    for at in range(first, last):
        followers[0, at - first] = min(word_at(levels, level + 1, at), levels[0, SIZE] - 1)
        followers[1, at - first] = total_of(levels, level + 1, at, at + 1)
    return followers


@compiled
def is_sound(levels: Numbers) -> bool:
    """Whether each n-gram has one context and a count, and a context's words rise."""
    for level in range(1, len(levels)):
        end = 0
        for context in range(levels[level - 1, SIZE]):
            first, last = span_of(levels, level - 1, FIRSTS, context, context + 1)
            if not end == first <= last <= levels[level, SIZE]:
                return False
            least_word, end = 0, last
            for node in range(first, last):
                word = word_at(levels, level, node)
                if not least_word <= word < levels[0, SIZE]:
                    return False
                if total_of(levels, level, node, node + 1) < 1:
                    return False
                least_word = word + 1
            if total_of(levels, level - 1, context, context + 1) < (last > first):
                return False
        if end != levels[level, SIZE]:
            return False
    return True


@compiled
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

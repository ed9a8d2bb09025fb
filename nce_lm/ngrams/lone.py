"""Lone n-grams: those that only one line of the corpus has, and from which it could be rebuilt.

Most were counted once. The few that come again within their line have to be listed in training.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.assembly import build_trie
from nce_lm.ngrams.evidence import NONE, Flags, Ngrams, Numbers
from nce_lm.ngrams.pruning import search
from nce_lm.ngrams.search import span_of, total_of, word_at
from nce_lm.ngrams.trie import BEFORE, FIRSTS, SIZE, Trie
from nce_lm.workers import compiled, threaded_map

LONGEST_LINE = 4096  # tokens. A longer one counts as several, since it may be a whole corpus

_AT_ONCE = 1 << 20
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64


def repeated_in_one_line(
    ids: NDArray[np.int32], end_id: int, word_counts: Numbers, trie: Trie | None, threads: int = 1
) -> Ngrams:
    """Single words too."""
    ids, order = np.asarray(ids).view(), trie.order if trie else 1
    ids.flags.writeable = False  # as a mapped file is, so that one compiled version serves

    def line_start(place: int) -> int:
        ends = np.flatnonzero(ids[max(place - LONGEST_LINE, 0) : place][::-1] == end_id)
        return min(place - int(ends[0]) if len(ends) and place < len(ids) else place, len(ids))

    def find(start: int) -> Ngrams:
        part = ids[line_start(start) : line_start(start + _AT_ONCE)]
        places, lengths, times = _repeats(part, end_id, order, word_counts).T
        steps = np.arange(order)[:, None]
        words = np.where(steps < lengths, part.take(places + steps, mode="clip"), NONE)
        is_lone = lengths == 1
        if trie:
            is_lone |= ((counts := find_in(trie, words)[1]) > 0) & (counts <= times)
        return Ngrams(words[:, is_lone], times[is_lone])

    parts = threaded_map(find, range(0, len(ids), _AT_ONCE), threads)
    return Ngrams(*(np.concatenate(x, -1) for x in zip(*parts, strict=True)))


def without_lone(
    trie: Trie, repeated: Ngrams, places: NDArray[np.int32], size: int, folder: Path | None
) -> Trie:
    """`places` has each word's id among `size`, rising, or NONE if no n-gram may have it."""
    numbers, counts = find_in(trie, repeated.words)
    is_dropped = np.zeros(sum(trie.sizes), bool)
    is_dropped[numbers[(counts > 0) & (counts <= repeated.counts)]] = True
    is_dropped[: trie.size] = places == NONE
    _drop_singles(trie.checked_levels, is_dropped)
    renumbered = np.append(places, np.int32(NONE))
    kept = (
        Ngrams(renumbered[words[:, chosen]], counts[chosen])
        for (words, counts), numbers in trie.numbered()
        if len(chosen := np.flatnonzero(~is_dropped[numbers]))
    )
    return build_trie(kept, trie.floors, size, int(places[trie.end_id]), folder)


def find_in(trie: Trie, words: NDArray[np.integer]) -> Numbers:
    """The number and the count of each n-gram, or zeros."""
    found: Numbers = _find(trie.levels, np.ascontiguousarray(words, np.int32))
    return found


@compiled
def _repeats(ids: NDArray[np.int32], end_id: int, order: int, word_counts: Numbers) -> Numbers:
    """The place, the length and the times of each n-gram that its line has more than once. A
    single word is listed only if it has no other times.
    """
    found, count = np.empty((len(ids) // 2 * order + 1, 3), np.int64), 0
    room = np.zeros((6, 4 * LONGEST_LINE), np.int64)
    places, slots, hashes, keys, times, rounds = (
        room[0],
        room[1],
        room[2],
        room[3],
        room[4],
        room[5],
    )
    start = turn = 0
    while start < len(ids):
        active = 0
        while active < min(LONGEST_LINE, len(ids) - start) and ids[start + active] != end_id:
            places[active], hashes[active], active = start + active, 0, active + 1
        end, mask = start + active, 255 if active < 64 else len(keys) - 1
        for length in range(1, order + 1):
            active, turn = active - (active > 0 and places[active - 1] + length > end), turn + 1
            for at in range(active):
                key = (hashes[at] ^ hashes[at] >> 32) + ids[places[at] + length - 1] + 1
                hashes[at] = key = key * _MULTIPLIER
                slot = key >> 40 & mask
                while rounds[slot] == turn and keys[slot] != key:
                    slot = slot + 1 & mask
                times[slot] = times[slot] * (rounds[slot] == turn) + 1
                keys[slot], rounds[slot], slots[at] = key, turn, slot
            before, active = active, 0
            for at in range(before):
                many = times[slots[at]]
                if many > 1:
                    if length > 1 or word_counts[ids[places[at]]] <= many:
                        found[count, 0], found[count, 1], found[count, 2] = places[at], length, many
                        count += 1
                    times[slots[at]] = 0  # it has been listed
                if many != 1:
                    places[active], hashes[active], active = places[at], hashes[at], active + 1
        start = end + (end < len(ids) and ids[end] == end_id)
    return found[:count]


@compiled
def _find(levels: Numbers, words: NDArray[np.int32]) -> Numbers:
    found = np.zeros((2, words.shape[1]), np.int64)
    for index in range(words.shape[1]):
        level, node = 0, np.int64(words[0, index]).item()
        while node != NONE and level + 1 < len(words) and words[level + 1, index] != NONE:
            low, high = span_of(levels, level, FIRSTS, node, node + 1)
            level, word = level + 1, words[level + 1, index]
            node = search(levels, level, low, high, word)
            node = node if node < high and word_at(levels, level, node) == word else NONE
        if node != NONE:
            found[0, index] = levels[level, BEFORE] + node
            found[1, index] = total_of(levels, level, node, node + 1)
    return found


@compiled
def _drop_singles(levels: Numbers, is_dropped: Flags) -> None:
    """And whatever has a context or a word that is dropped."""
    for level in range(1, len(levels)):
        for context in range(levels[level - 1, SIZE]):
            first, last = span_of(levels, level - 1, FIRSTS, context, context + 1)
            for node in range(first, last):
                is_dropped[levels[level, BEFORE] + node] |= (
                    is_dropped[levels[level - 1, BEFORE] + context]
                    or total_of(levels, level, node, node + 1) < 2
                    or is_dropped[word_at(levels, level, node)]
                )

"""Fewer n-grams: the commonest that fit the memory, those that are worth the most in a file, or
all but the *lone* ones, which only one line has and from which it could be rebuilt.
"""

from pathlib import Path

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids, Integers
from nce_lm.base.workers import threaded_map
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.trie import Trie, build_trie

LONGEST_LINE = 4096  # tokens. A longer one counts as several, since it may be a whole corpus

_HIGHEST_FLOOR = 256
_GRADES = 1 << 16
_AT_ONCE = 1 << 20


def with_floors(trie: Trie, byte_count: float, folder: Path | None = None) -> Trie:
    """At about that size. The n-grams that were seen once go first, from the longest to the
    shortest, then those seen twice, and so on.
    """
    counter = np.zeros((trie.order + 1, _HIGHEST_FLOOR + 1), np.int64)
    for ngrams in trie.listed():
        np.add.at(counter, (ngrams.lengths, ngrams.counts.clip(max=_HIGHEST_FLOOR)), 1)
    floors, excess = trie.floors.copy(), sum(trie.sizes) * (1 - byte_count / trie.byte_count)
    while excess > 0 and floors[2] < _HIGHEST_FLOOR:
        length = trie.order - int(floors[:1:-1].argmin())
        excess -= counter[length, floors[length]]
        floors[length] += 1
    kept = (x.only((x.counts >= floors[x.lengths]) | (x.lengths == 1)) for x in trie.listed())
    return build_trie(kept, floors, trie.size, trie.end_id, folder)


class Ranking:
    """The n-grams by the likelihood that new text would lose without each."""

    def __init__(self, trie: Trie) -> None:
        self._trie, self._grades = trie, trie.checked.grade()
        parts = np.array_split(self._grades[trie.size :], 1 + len(self._grades) // (1 << 22))
        counter = sum(np.bincount(part, minlength=_GRADES) for part in parts)
        self._at_least = np.cumsum(np.asarray(counter)[::-1])[::-1]

    def best(self, count: float, folder: Path | None = None) -> Trie:
        """At most that many n-grams."""
        trie, grade = self._trie, int(np.argmax(self._at_least <= max(count, 0)))
        kept = trie.listed(None, self._grades, grade)
        return build_trie(kept, trie.floors, trie.size, trie.end_id, folder) if grade else trie


def repeated_in_one_line(
    ids: Ids, end_id: int, word_counts: Integers, trie: Trie | None, threads: int = 1
) -> Ngrams:
    """The lone words and n-grams that their counts do not show to be so."""
    order = trie.order if trie else 1

    def line_start(place: int) -> int:
        ends = np.flatnonzero(ids[max(place - LONGEST_LINE, 0) : place][::-1] == end_id)
        return min(place - int(ends[0]) if len(ends) and place < len(ids) else place, len(ids))

    def find(start: int) -> Ngrams:
        part = np.asarray(ids[line_start(start) : line_start(start + _AT_ONCE)])
        found = core.repeats_within_lines(part, end_id, order, word_counts, LONGEST_LINE)
        (places, lengths, times), steps = found.reshape(-1, 3).T, np.arange(order)[:, None]
        words = np.where(steps < lengths, part.take(places + steps, mode="clip"), NONE)
        counts = trie.find(words)[1] if trie else times
        return Ngrams(words, times).only((lengths == 1) | (counts > 0) & (counts <= times))

    return Ngrams.joined(threaded_map(find, range(0, len(ids), _AT_ONCE), threads))


def without_lone(trie: Trie, repeated: Ngrams, places: Ids, size: int, folder: Path | None) -> Trie:
    """`places` has each word's id among `size`, rising, or NONE if no n-gram may have it."""
    numbers, counts = trie.find(repeated.words)
    is_kept = np.ones(sum(trie.sizes), np.uint16)
    is_kept[numbers[(counts > 0) & (counts <= repeated.counts)]] = 0
    is_kept[: trie.size] = places != NONE
    trie.checked.grade_singles(is_kept)
    kept = (ngrams.renumbered(places) for ngrams in trie.listed(None, is_kept, 1))
    return build_trie(kept, trie.floors, size, int(places[trie.end_id]), folder)

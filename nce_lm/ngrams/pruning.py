"""Fewer n-grams: the commonest that fit the memory, or those that are worth the most in a file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.assembly import build_trie
from nce_lm.ngrams.evidence import NONE, Ngrams, Numbers
from nce_lm.ngrams.search import span_of, total_of, word_at
from nce_lm.ngrams.trie import BEFORE, FIRSTS, SIZE, Trie
from nce_lm.workers import compiled, inlined

_HIGHEST_FLOOR = 256
_GRADES = 1 << 16
_GRADES_PER_NAT = 2048


def with_floors(trie: Trie, byte_count: float, folder: Path | None = None) -> Trie:
    """At about that size. The n-grams that were seen once go first, from the longest to the
    shortest, then those seen twice, and so on.
    """
    census = np.zeros((trie.order + 1, _HIGHEST_FLOOR + 1), np.int64)
    for words, counts in trie.listed():
        np.add.at(census, (_lengths(words), counts.clip(max=_HIGHEST_FLOOR)), 1)
    floors, excess = trie.floors.copy(), sum(trie.sizes) * (1 - byte_count / trie.byte_count)
    while excess > 0 and floors[2] < _HIGHEST_FLOOR:
        length = trie.order - int(floors[:1:-1].argmin())
        excess -= census[length, floors[length]]
        floors[length] += 1
    return _only(trie, lambda x, _: x.counts >= floors[_lengths(x.words)], floors, folder)


class Ranking:
    """Grades each n-gram by the likelihood that new text would lose without it (Stolcke's
    criterion, under absolute discounting). A context is worth as much as its best extension.
    """

    def __init__(self, trie: Trie) -> None:
        self._trie, self._grades = trie, np.zeros(sum(trie.sizes), np.uint16)
        _grade(trie.checked_levels, self._grades)
        parts = np.array_split(self._grades[trie.size :], 1 + len(self._grades) // (1 << 22))
        census = sum(np.bincount(part, minlength=_GRADES + 1) for part in parts)
        self._at_least = np.cumsum(np.asarray(census)[::-1])[::-1]

    def best(self, count: float, folder: Path | None = None) -> Trie:
        """At most that many n-grams."""
        grade = int(np.argmax(self._at_least <= max(count, 0)))
        if not grade:
            return self._trie
        return _only(self._trie, lambda _, at: self._grades[at] >= grade, self._trie.floors, folder)


def _only(
    trie: Trie,
    is_kept: Callable[[Ngrams, Numbers], NDArray[np.bool_]],
    floors: Numbers,
    folder: Path | None,
) -> Trie:
    def kept(ngrams: Ngrams, numbers: Numbers) -> Ngrams:
        chosen = np.flatnonzero(is_kept(ngrams, numbers) | (numbers < trie.size))
        return Ngrams(ngrams.words.take(chosen, 1), ngrams.counts.take(chosen))

    return build_trie((kept(*x) for x in trie.numbered()), floors, trie.size, trie.end_id, folder)


def _lengths(words: NDArray[np.int32]) -> Numbers:
    lengths: Numbers = (words != NONE).sum(0)
    return lengths


@compiled
def _grade(levels: Numbers, grades: NDArray[np.uint16]) -> None:
    size = levels[0, SIZE]
    unigram = np.empty(size, np.float32)
    for word in range(size):
        unigram[word] = (total_of(levels, 0, word, word + 1) + 1) / (
            total_of(levels, 0, 0, size) + size
        )
    # For each n-gram of the level before: its probability, and its node without its first word.
    chances, suffixes = unigram, np.zeros(size, np.uint32)
    for level in range(1, len(levels)):
        size = levels[level, SIZE]
        once = twice = 1
        for node in range(size):
            count = total_of(levels, level, node, node + 1)
            once, twice = once + (count == 1), twice + (count == 2)
        discount = once / (once + 2 * twice)
        new_chances, new_suffixes = np.empty(size, np.float32), np.empty(size, np.uint32)
        for context in range(levels[level - 1, SIZE]):
            first, last = span_of(levels, level - 1, FIRSTS, context, context + 1)
            kept = total_of(levels, level, first, last)
            total = max(total_of(levels, level - 1, context, context + 1), kept)
            backoff = (total - kept + discount * (last - first)) / total
            low = high = 0
            if level > 1 and suffixes[context] < levels[level - 2, SIZE]:
                shorter = np.int64(suffixes[context])
                low, high = span_of(levels, level - 2, FIRSTS, shorter, shorter + 1)
            for node in range(first, last):
                suffix = word = word_at(levels, level, node)
                if level > 1:
                    low = search(levels, level - 1, low, high, word)
                    is_there = low < high and word_at(levels, level - 1, low) == word
                    suffix = low if is_there else 0xFFFFFFFF
                without = backoff * (chances[suffix] if suffix < len(chances) else unigram[word])
                expected = total_of(levels, level, node, node + 1) - discount
                new_chances[node], new_suffixes[node] = expected / total + without, suffix
                worth = expected * np.log1p(expected / total / without)
                grade = _GRADES / 2 + _GRADES_PER_NAT * np.log(worth)
                grades[levels[level, BEFORE] + node] = min(max(grade, 0), _GRADES - 1)
        chances, suffixes = new_chances, new_suffixes
    for level in range(len(levels) - 2, 0, -1):
        for context in range(levels[level, SIZE]):
            first, last = span_of(levels, level, FIRSTS, context, context + 1)
            at = levels[level, BEFORE] + context
            for node in range(first, last):
                grades[at] = max(grades[at], grades[levels[level + 1, BEFORE] + node])


@inlined
def search(levels: Numbers, level: int, low: int, high: int, word: int) -> int:
    """The first node from `low` whose word is no lower."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if word_at(levels, level, middle) < word else (low, middle)
    return low

"""Three ways to make a trie with fewer n-grams.

- `prune_by_count` keeps the commonest, when the counts outgrow the memory in training.
- `NgramRanking` keeps the most useful, when an exported file must fit a size.
- `drop_single_line_ngrams` removes those that occur in only one line of the corpus, since that line
  could be rebuilt from them.

Every context that remains keeps its old count, so a look-up can tell how much was pruned after it.
"""

from pathlib import Path

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids, Integers
from nce_lm.base.workers import map_in_threads
from nce_lm.lm.ngrams.counts import NONE, Ngrams
from nce_lm.lm.ngrams.trie import Trie, build_trie

# A line of more tokens than this counts as several lines, since it may be a whole corpus.
_MAX_LINE_TOKENS = 4096
# Pruning by count never raises a minimum count above this, even if the trie is still too large.
_MAX_MIN_COUNT = 256
# A grade is a uint16.
_NUM_GRADES = 1 << 16
# `np.bincount` copies its input as int64, so it is given this many grades at a time.
_GRADES_PER_CHUNK = 1 << 22
# A thread searches about this many tokens at a time for repeats within a line.
_TOKENS_PER_SEARCH = 1 << 20


def prune_by_count(trie: Trie, max_bytes: float, folder: Path | None = None) -> Trie:
    """Return the trie pruned to about `max_bytes`, by a minimum count for each length of n-gram.

    The n-grams that were seen once go first, from the longest to the shortest. Then those that were
    seen twice go, and so on. Single words always stay.
    """
    # histogram[n, c] is the number of n-grams of n words that have the count c.
    histogram = np.zeros((trie.order + 1, _MAX_MIN_COUNT + 1), np.int64)
    for chunk in trie.iterate():
        np.add.at(histogram, (chunk.lengths, chunk.counts.clip(max=_MAX_MIN_COUNT)), 1)

    min_counts = trie.min_counts.copy()
    num_to_remove = sum(trie.level_sizes) * (1 - max_bytes / trie.num_bytes)
    longest_first = range(trie.order, 1, -1)
    while num_to_remove > 0 and min_counts[2] < _MAX_MIN_COUNT:  # that of bigrams rises last
        length = min(longest_first, key=lambda length: min_counts[length])
        num_to_remove -= histogram[length, min_counts[length]]
        min_counts[length] += 1

    def prune(chunk: Ngrams) -> Ngrams:
        lengths = chunk.lengths
        return chunk.subset((chunk.counts >= min_counts[lengths]) | (lengths == 1))

    return build_trie(
        map(prune, trie.iterate()), min_counts, trie.vocabulary_size, trie.end_id, folder
    )


class NgramRanking:
    """Ranks a trie's n-grams by the likelihood that new text would lose without each.

    That is Stolcke's criterion, which the core computes and rounds to a 16-bit *grade*. The ranking
    is made once, and can then be cut at several sizes.
    """

    def __init__(self, trie: Trie) -> None:
        self._trie = trie
        self._grades = trie.validated_core.grade_ngrams()
        prunable_grades = self._grades[trie.vocabulary_size :]  # single words always stay
        histogram = np.zeros(_NUM_GRADES, np.int64)
        for start in range(0, len(prunable_grades), _GRADES_PER_CHUNK):
            chunk = prunable_grades[start : start + _GRADES_PER_CHUNK]
            histogram += np.bincount(chunk, minlength=_NUM_GRADES)
        # For each grade, the number of n-grams that have it or a higher one.
        self._num_at_or_above = np.cumsum(histogram[::-1])[::-1]

    def keep_best(self, max_ngrams: float, folder: Path | None = None) -> Trie:
        """Return a trie of every word, and at most `max_ngrams` of the best longer n-grams."""
        trie = self._trie
        min_grade = int(np.argmax(self._num_at_or_above <= max(max_ngrams, 0)))
        if min_grade == 0:
            return trie
        kept = trie.iterate(grades=self._grades, min_grade=min_grade)
        return build_trie(kept, trie.min_counts, trie.vocabulary_size, trie.end_id, folder)


def find_single_line_repeats(
    ids: Ids, end_id: int, word_counts: Integers, trie: Trie | None, threads: int = 1
) -> Ngrams:
    """Return the words and n-grams that occur more than once, but all within one line.

    An n-gram with a count of 1 is plainly a single-line n-gram. These others can be found only
    while the corpus is at hand. Each is returned with the number of times that its line has it.
    Without a trie, only words are searched for.
    """
    order = trie.order if trie else 1

    def search_chunk(start: int) -> Ngrams:
        first = _find_line_start(ids, end_id, start)
        last = _find_line_start(ids, end_id, start + _TOKENS_PER_SEARCH)
        chunk = np.asarray(ids[first:last])
        repeats = core.find_repeats_within_lines(
            chunk, end_id, order, word_counts, _MAX_LINE_TOKENS
        )
        positions, lengths, counts_in_line = repeats.reshape(-1, 3).T
        offsets = np.arange(order)[:, None]
        words = np.where(offsets < lengths, chunk.take(positions + offsets, mode="clip"), NONE)

        is_single_line = lengths == 1  # the core has checked these against `word_counts`
        if trie:
            _, corpus_counts = trie.find_ngrams(words)
            is_single_line |= (corpus_counts > 0) & (corpus_counts <= counts_in_line)
        return Ngrams(words, counts_in_line).subset(is_single_line)

    return Ngrams.concatenate(
        map_in_threads(search_chunk, range(0, len(ids), _TOKENS_PER_SEARCH), threads)
    )


def _find_line_start(ids: Ids, end_id: int, position: int) -> int:
    """Return the start of the line that holds the position, so that chunks do not cut lines.

    A line that starts more than `_MAX_LINE_TOKENS` back is cut at the position itself.
    """
    if position >= len(ids):
        return len(ids)
    search_start = max(position - _MAX_LINE_TOKENS, 0)
    line_ends = np.flatnonzero(ids[search_start:position] == end_id)
    if len(line_ends) == 0:
        return position
    return search_start + int(line_ends[-1]) + 1


def drop_single_line_ngrams(
    trie: Trie, repeats: Ngrams, new_ids: Ids, new_vocabulary_size: int, folder: Path | None
) -> Trie:
    """Return the trie without the n-grams that only one line has, and in a new vocabulary.

    `repeats` is from `find_single_line_repeats`. `new_ids` has each word's new id, in ascending
    order, or NONE if every n-gram that has the word must go too.
    """
    # The grades here are just 1 for an n-gram that stays, and 0 for one that goes.
    grades = np.ones(sum(trie.level_sizes), np.uint16)
    ngram_ids, counts = trie.find_ngrams(repeats.words)
    is_single_line = (counts > 0) & (counts <= repeats.counts)
    grades[ngram_ids[is_single_line]] = 0
    grades[: trie.vocabulary_size] = new_ids != NONE
    # This zeroes the longer n-grams that were counted once, or whose last word goes.
    trie.validated_core.zero_singleton_grades(grades)

    kept = (chunk.renumbered(new_ids) for chunk in trie.iterate(grades=grades, min_grade=1))
    new_end_id = int(new_ids[trie.end_id])
    return build_trie(kept, trie.min_counts, new_vocabulary_size, new_end_id, folder)

"""What counts say of the next word.

A context is the latest words, and never reaches back beyond the start of its line. Each context
gives two distributions: its words by their counts less one, and all of them alike. Every absolute
discount is a blend of those two.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Array, Booleans, Floats, Ids, Integers

NONE = -1  # in place of a word, an n-gram or a context

SHUT = -1e4  # TEMPORARY
_FEWEST_COPIED = 6  # n-grams that only one other line has, in a near copy of it


class Matches(NamedTuple):
    """For each length of context, and each token: [order - 1, tokens]."""

    times: Integers  # that the token followed the context
    total: Integers  # the same for all words
    kinds: Integers  # how many words did
    pruned: Integers  # the times that are missing from `total`
    length: Integers  # of the context, which may be cut short by its line's start
    context: Integers  # a number for the context, or NONE
    ngram: Integers  # a number for the context with the token, or NONE

    def longest(self) -> Integers:
        """For each token, the words in the longest n-gram that was counted."""
        lengths: Integers = 1 + (self.length * (self.times > 0)).max(0)
        return lengths


class Ngrams(NamedTuple):
    """A stretch of a list in dictionary order, where an n-gram comes before its extensions."""

    words: Ids  # [order, n-grams], with NONE after the end of a short one
    counts: Integers

    @classmethod
    def joined(cls, parts: Iterable["Ngrams"]) -> "Ngrams":
        return cls(*(np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)))

    @property
    def lengths(self) -> Integers:
        return np.asarray((self.words != NONE).sum(0))

    def only(self, is_kept: Booleans) -> "Ngrams":
        return Ngrams(self.words[:, is_kept], self.counts[is_kept])

    def renumbered(self, places: Ids) -> "Ngrams":
        return Ngrams(np.append(places, np.int32(NONE))[self.words], self.counts)


def familiar_lines(longest: Array, may_be: Booleans, ends: Integers) -> Booleans:
    """Which lines were counted, or are near copies of one that was. For each token it is given the
    count of the longest n-gram, and whether its n-grams may all have been counted.
    """
    starts, lengths = np.append(0, ends[:-1]), np.diff(ends, prepend=0)
    is_whole: Booleans = np.logical_and.reduceat(may_be, starts)
    once = np.add.reduceat(longest == 1, starts, dtype=np.int32)
    return is_whole | (once >= np.maximum(lengths / 2, _FEWEST_COPIED))


def without_records(
    found: Matches, line_ends: Integers, record_ends: Integers, is_corpus: bool = True
) -> tuple[Matches, Booleans]:
    """As if each record's own lines had not been counted, and which tokens are in such lines. The
    ends are places among the tokens. If the text `is_corpus`, an n-gram that may have been pruned
    is taken to have been counted.
    """
    records = np.arange(len(record_ends)).repeat(np.diff(record_ends, prepend=0))
    may_be = found.times[-1] > 0
    if is_corpus:
        may_be = ((found.times > 0) | (found.pruned > 0) | (found.context == NONE)).all(0)
    is_counted = familiar_lines(found.times[-1], may_be, line_ends)
    is_counted = is_counted.repeat(np.diff(line_ends, prepend=0))
    times, total, kinds, pruned = (array.copy() for array in found[:4])
    for row in range(len(times)):
        ngram, context = (_groups(records, x[row]) for x in (found.ngram, found.context))
        copies = np.bincount(ngram, is_counted)[ngram].astype(np.int64)
        taken = np.minimum(copies, times[row])
        portion = is_counted / np.maximum(copies, 1)  # so that an n-gram is summed only once
        total[row] -= _sums(context, portion * taken)
        kinds[row] -= _sums(context, portion * (taken > 0) * (taken == times[row]))
        pruned[row] -= np.minimum(_sums(context, is_counted & (times[row] == 0)), pruned[row])
        times[row] -= taken
    return found._replace(times=times, total=total, kinds=kinds, pruned=pruned), is_counted


def copies_in(records: Integers, numbers: NDArray[np.integer]) -> Integers:
    """How often each number comes in its own record."""
    return np.bincount(groups := _groups(records, numbers))[groups]


def evidence_of(found: Matches) -> Floats:  # TEMPORARY
    """[tokens, 5, order - 1]: the masses of the two distributions before they are normalised, the
    token's probability under each, and the mass that was pruned.
    """
    seen = np.minimum(found.times, 1)
    rows = found.total - found.kinds, found.kinds, found.times - seen, seen, found.pruned
    evidence = np.array(rows, np.float32)
    evidence[2:4] /= np.maximum(evidence[:2], 1)
    return np.ascontiguousarray(evidence.transpose(2, 0, 1))


def features_of(found: Matches) -> Floats:  # TEMPORARY
    """All that the gate needs of `evidence_of`, worked out ahead of the step. Side by side are its
    input, what it adds to each part's logit, and the token's log-probability in each of the counts.

    Pruned n-grams are taken to have been seen once each, as most were. The gate then sees what it
    saw before pruning, and their part of a share goes to the other parts.
    """
    repeats, kept, by_count, alike, pruned = np.moveaxis(evidence_of(found), -2, 0)
    kinds = kept + pruned
    totals = repeats + kinds
    features = np.log1p(totals) / 4, np.log1p(kinds) / 4, kinds / totals.clip(1)
    with np.errstate(all="ignore"):
        left = np.where(kept > 0, np.log(kept / kinds), SHUT)
        priors = np.zeros_like(left[..., :1]), np.where(repeats > 0, 0, SHUT), left
        log_probs = np.log(by_count), np.log(alike)
    return np.concatenate([*features, *priors, *log_probs], -1, dtype=np.float32)


def _groups(records: Integers, numbers: NDArray[np.integer]) -> Integers:
    """One number for each distinct pair."""
    return np.unique(records * (numbers.max(initial=0) + 2) + numbers, return_inverse=True)[1]


def _sums(groups: Integers, values: Array) -> Integers:
    """Over each one's group."""
    sums: Integers = np.rint(np.bincount(groups, values)).astype(np.int64)[groups]
    return sums

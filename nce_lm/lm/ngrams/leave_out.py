"""Takes a record's own n-grams back out of the counts.

A model has counted every line of its corpus, so it finds them all likely, even the junk. To score
such a record fairly, its look-ups are corrected to what they would be had it never been counted.
The trie itself does not change, and each record is left out by itself. Training does the same for
one token at a time, in `core/lm/leave_one_out.h`.

A *record* is one or more consecutive lines. The ends of lines and records are given as positions
among the tokens, each just after the last token.
"""

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Array, Booleans, Integers
from nce_lm.lm.ngrams.counts import NONE, Matches

# A line is a near copy of a counted line if at least this many of its longest n-grams, and at least
# this fraction of them, were counted exactly once. The number keeps short lines from matching by
# accident. Both were chosen by judgement.
_MIN_COPIED_NGRAMS = 6
_MIN_COPIED_FRACTION = 0.5


def find_counted_lines(
    full_order_counts: Array, may_be_counted: Booleans, line_ends: Integers
) -> Booleans:
    """Return, for each line, whether it was counted or is a near copy of a line that was.

    For each token, `full_order_counts` has the count of the n-gram of `order` words that ends
    there, or of fewer near the start of a line. It only matters where that is exactly 1.
    `may_be_counted` is false for a token that ends an n-gram which the corpus certainly lacks.
    """
    line_starts = np.append(0, line_ends[:-1])
    line_lengths = np.diff(line_ends, prepend=0)
    is_wholly_counted: Booleans = np.logical_and.reduceat(may_be_counted, line_starts)
    num_counted_once = np.add.reduceat(full_order_counts == 1, line_starts, dtype=np.int32)
    min_copied = np.maximum(_MIN_COPIED_FRACTION * line_lengths, _MIN_COPIED_NGRAMS)
    return is_wholly_counted | (num_counted_once >= min_copied)


def leave_out_records(
    matches: Matches, line_ends: Integers, record_ends: Integers, is_corpus: bool = True
) -> tuple[Matches, Booleans]:
    """Return the matches as they would be if each token's own record had not been counted.

    Only the lines that `find_counted_lines` recognises are subtracted, and the second result says
    which tokens are in them. An n-gram that the trie lacks usually shows that its line was not
    counted. But `is_corpus` says that the text is known to be the model's corpus, and then pruning
    is assumed to have removed such an n-gram, wherever that is possible.

    The ids of contexts and n-grams stay as they were, even where a count falls to zero.
    """
    is_counted = _find_counted_tokens(matches, line_ends, is_corpus)
    record_ids = np.arange(len(record_ends)).repeat(np.diff(record_ends, prepend=0))
    counts = matches.ngram_count.copy()
    totals = matches.total.copy()
    num_successors = matches.num_successors.copy()
    pruned_totals = matches.pruned_total.copy()

    for row in range(len(counts)):
        # A group is the tokens of one record that have the same n-gram, or the same context.
        ngram_groups = _group_within_records(record_ids, matches.ngram_id[row])
        context_groups = _group_within_records(record_ids, matches.context_id[row])
        copies_in_record = _sum_over_groups(ngram_groups, is_counted)
        # A near copy of a counted line may have an n-gram more often than the corpus does.
        removed = np.minimum(copies_in_record, counts[row])
        loses_successor = (removed > 0) & (removed == counts[row])
        was_pruned = is_counted & (counts[row] == 0)
        # Each of an n-gram's m copies weighs 1 / m, so a sum over a context has the n-gram once.
        copy_weights = is_counted / np.maximum(copies_in_record, 1)

        counts[row] -= removed
        totals[row] -= _sum_over_groups(context_groups, copy_weights * removed)
        num_successors[row] -= _sum_over_groups(context_groups, copy_weights * loses_successor)
        pruned_in_record = _sum_over_groups(context_groups, was_pruned)
        pruned_totals[row] -= np.minimum(pruned_in_record, pruned_totals[row])

    corrected = Matches(
        counts,
        totals,
        num_successors,
        pruned_totals,
        matches.context_length,
        matches.context_id,
        matches.ngram_id,
    )
    return corrected, is_counted


def count_within_records(record_ids: Integers, values: NDArray[np.integer]) -> Integers:
    """Return how many times each value occurs within its own record."""
    groups = _group_within_records(record_ids, values)
    return np.bincount(groups)[groups]


def _find_counted_tokens(matches: Matches, line_ends: Integers, is_corpus: bool) -> Booleans:
    """Return, for each token, whether its line is in the counts."""
    full_order_counts = matches.ngram_count[-1]
    if is_corpus:
        # Pruning may have removed the n-gram, or its whole context.
        may_be_pruned = (matches.pruned_total > 0) | (matches.context_id == NONE)
        may_be_counted = ((matches.ngram_count > 0) | may_be_pruned).all(0)
    else:
        may_be_counted = full_order_counts > 0
    is_line_counted = find_counted_lines(full_order_counts, may_be_counted, line_ends)
    return is_line_counted.repeat(np.diff(line_ends, prepend=0))


def _group_within_records(record_ids: Integers, values: NDArray[np.integer]) -> Integers:
    """Number the distinct (record, value) pairs from 0, and return each token's number."""
    num_possible_values = values.max(initial=0) + 2  # from NONE to the largest
    _, groups = np.unique(record_ids * num_possible_values + values, return_inverse=True)
    return groups


def _sum_over_groups(groups: Integers, values: Array) -> Integers:
    """Return, for each token, the sum of the values in its group, rounded to an integer."""
    sums: Integers = np.rint(np.bincount(groups, values)).astype(np.int64)[groups]
    return sums

"""Takes a record's own n-grams back out of the counts.

A model has counted every line of its corpus, so it finds them all likely, even the junk. To score
such a record fairly, its look-ups are corrected to what they would be had it never been counted.
The trie itself does not change, and each record is left out by itself. The loops are in
`core/ngrams/leave_out.cpp`. Training does the same for one token at a time, in
`core/lm/leave_one_out.h`.

A *record* is one or more consecutive lines. Its end is given as a position among the tokens, just
after its last token.
"""

from itertools import pairwise

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Ids, Integers
from nce_lm.base.workers import map_with_thread_each
from nce_lm.lm.ngrams.counts import TokenCounts
from nce_lm.lm.ngrams.trie import Trie

_MIN_TOKENS_PER_THREAD = 4096  # Fewer are not worth starting a thread for.


def leave_out_records(
    trie: Trie, ids: Ids, record_ends: Integers, is_corpus: bool = True, threads: int = 1
) -> tuple[TokenCounts, Booleans]:
    """Return each token's counts as they would be if its own record had not been counted.

    Only the lines that were counted, or are near copies of such lines, are subtracted, and the
    second result says which tokens are in them. An n-gram that the trie lacks usually shows that
    its line was not counted. But `is_corpus` says that the text is known to be the model's corpus,
    and then pruning is assumed to have removed such an n-gram, wherever that is possible.
    """
    words = np.ascontiguousarray(ids, np.int32)
    ends = np.ascontiguousarray(record_ends, np.int64)
    counts = TokenCounts.allocate(trie.order - 1, len(words))
    is_counted = np.empty(len(words), np.uint8)
    index = trie.index.for_scoring(len(words))

    def leave_out(records: tuple[int, int]) -> None:
        first, end = records
        core.leave_out_records(
            trie.core, index, words, ends, is_corpus, first, end, counts.array, is_counted
        )

    num_parts = min(threads, 1 + len(words) // _MIN_TOKENS_PER_THREAD)
    even_cuts = np.arange(1, num_parts) * (len(words) // num_parts)
    first_records = [0, *ends.searchsorted(even_cuts).tolist(), len(ends)]
    map_with_thread_each(leave_out, list(pairwise(first_records)))
    return counts, is_counted.view(bool)

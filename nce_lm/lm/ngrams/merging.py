"""Merges two tries, so that a model that is trained further keeps its parent's counts."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option, setting_name
from nce_lm.lm.ngrams.counting import MAX_COUNTED_TOKENS
from nce_lm.lm.ngrams.counts import Ngrams
from nce_lm.lm.ngrams.trie import Trie, build_trie, unpruned_min_counts


def merge_tries(old: Trie, new: Trie, new_ids: Ids, folder: Path | None = None) -> Trie:
    """Return a trie with the n-grams of both, in the vocabulary of `new`.

    An n-gram gets the larger of its two counts, so that text which both have seen counts only once.
    `new_ids` has the id in `new` of each word of `old`. It must be ascending, so that renumbering
    keeps the n-grams in order. `new` must not have been pruned, so the result has no minimum
    counts, even if `old` had.

    The result's arrays are mapped from temporary files, which are made in `folder` if it is given.
    """
    old_chunks = (chunk.renumbered(new_ids) for chunk in old.iterate())
    chunks = _refuse_overflow(_merge_sorted(old_chunks, new.iterate()), old.order)
    return build_trie(
        chunks, unpruned_min_counts(old.order), new.vocabulary_size, new.end_id, folder
    )


def _merge_sorted(first: Iterator[Ngrams], second: Iterator[Ngrams]) -> Iterator[Ngrams]:
    """Merge two streams of non-empty chunks, each in dictionary order, into one such stream."""
    # For each stream that has not ended, the n-grams that have been read from it but not yielded.
    pending = {first: next(first), second: next(second)}
    while pending:
        # Nothing that either stream has yet to give can come before the lower of their last pending
        # n-grams. So everything up to that one is final.
        lagging = min(pending, key=lambda stream: pending[stream].words[:, -1].tolist())
        last_final_ngram = pending[lagging].words[:, -1:]
        words, counts = Ngrams.sort_and_merge(pending.values(), add_counts=False)
        num_final = (words == last_final_ngram).all(0).argmax() + 1
        yield Ngrams(words[:, :num_final].copy(), counts[:num_final])

        # The lagging stream's n-grams have all been yielded, so whatever is left is the other's. A
        # stream with nothing left reads its next chunk.
        remainder = Ngrams(words[:, num_final:], counts[num_final:])
        for stream in list(pending):
            if stream is not lagging and len(remainder.counts):
                pending[stream] = remainder
                continue
            chunk = next(stream, None)
            if chunk is None:
                del pending[stream]
            else:
                pending[stream] = chunk


def _refuse_overflow(chunks: Iterable[Ngrams], order: int) -> Iterator[Ngrams]:
    """Pass the chunks on, unless the counts of one length add up to more than a trie can hold."""
    totals_by_length = np.zeros(order + 1)
    for chunk in chunks:
        totals_by_length += np.bincount(chunk.lengths, chunk.counts, order + 1)
        if totals_by_length.max() > MAX_COUNTED_TOKENS:
            raise ConfigError(
                f"the corpus and the model of {option('--init-from')} together have too many "
                f"n-grams to count. Lower {setting_name('train.counted_tokens')}.",
                setting="train.counted_tokens",
            )
        yield chunk

"""Counts n-grams by sorting their keys."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nce_lm.ngrams.keys import context_keys
from nce_lm.progress import Update, ignore

_STRETCH = 1 << 16  # a corpus that is too long is counted in stretches of this many tokens
_KEYS_AT_ONCE = 1 << 18
_LAST_KEY = 2**63 - 1


class Counts(NamedTuple):
    keys: NDArray[np.int64]  # rising. The last matches nothing, and ends every search
    sums: NDArray[np.int32]  # of the counts of the keys before each


class Counted(NamedTuple):
    """Which tokens of a corpus are counted: all, or about `most`, from all over it."""

    tokens: int
    most: int

    def includes(self, places: NDArray[np.intp]) -> NDArray[np.bool_]:
        return places % _STRETCH < self._length

    def spans(self) -> list[range]:
        starts = range(0, self.tokens, _STRETCH)
        return [range(start, min(start + self._length, self.tokens)) for start in starts]

    @property
    def _length(self) -> int:
        return min(-(-_STRETCH * self.most // self.tokens), _STRETCH)


def count_ngrams(
    ids: NDArray[np.int32],
    counted: Counted,
    order: int,
    end_id: int,
    vocabulary_size: int,
    threads: int = 1,
    update: Update = ignore,
) -> Counts:
    """Of 2 to `order` words. `update` is told the share that is done."""
    lengths, spans = order - 1, counted.spans()
    keys = np.empty(lengths * sum(map(len, spans)) + 1, np.int64)
    by_length, filled = keys[:-1].reshape(lengths, -1), 0
    for span in spans:
        words = ids[max(span.start - lengths, 0) : span.stop]
        words = np.pad(words, (len(span) + lengths - len(words), 0), constant_values=end_id)
        shifted = torch.from_numpy(words).long().unfold(0, len(span), 1)
        found = context_keys(shifted[:-1].flip(0), end_id, vocabulary_size).add_(shifted[-1])
        by_length[:, filled : filled + len(span)] = found.numpy()
        filled += len(span)
        update(span.stop / len(ids) / 2)
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.ndarray.sort, by_length))
    keys[-1] = _LAST_KEY
    return _without_repeats(keys)


def merged(first: Counts, second: Counts) -> Counts:
    """The larger of each n-gram's counts, so that text which both have seen counts once."""
    keys = np.concatenate([first.keys[:-1], second.keys[:-1]])
    order = np.argsort(keys, kind="stable")
    keys, counts = keys[order], np.concatenate([np.diff(first.sums), np.diff(second.sums)])[order]
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    sums = np.append(0, np.maximum.reduceat(counts, starts)).cumsum(dtype=np.int32)
    return Counts(np.append(keys[starts], _LAST_KEY), sums)


def _without_repeats(keys: NDArray[np.int64]) -> Counts:
    """In place, since the keys are most of the memory. A key's first place is its sum."""
    sums, kept, previous = np.empty(len(keys), np.int32), 0, -1
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        part = keys[start : start + _KEYS_AT_ONCE]
        firsts = np.flatnonzero(np.append(part[0] != previous, part[1:] != part[:-1]))
        previous, new = int(part[-1]), slice(kept, kept + len(firsts))
        keys[new], sums[new], kept = part[firsts], start + firsts, new.stop
    return Counts(keys[:kept], sums[:kept])

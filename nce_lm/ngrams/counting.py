"""Counts n-grams by sorting their keys."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nce_lm.errors import ConfigError
from nce_lm.ngrams.keys import context_keys
from nce_lm.progress import Update, ignore

_STRETCH = 1 << 16  # a corpus that is too long is counted in stretches of up to this many tokens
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
        return places % self._stretch < self._length

    def spans(self) -> list[range]:
        starts = range(0, self.tokens, self._stretch)
        return [range(start, min(start + self._length, self.tokens)) for start in starts]

    @property
    def _stretch(self) -> int:
        return math.ceil(self.tokens / math.ceil(self.tokens / _STRETCH))

    @property
    def _length(self) -> int:
        return min(math.ceil(self._stretch * self.most / self.tokens), self._stretch)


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
    more_keys, more_counts = second.keys[:-1], np.diff(second.sums)
    counts = np.diff(first.sums, prepend=first.sums[0])  # of the key before each
    places = np.searchsorted(first.keys, more_keys)
    is_new = first.keys[places] != more_keys
    np.maximum.at(counts, places[~is_new] + 1, more_counts[~is_new])
    counts = np.insert(counts, places[is_new] + 1, more_counts[is_new])
    if counts.sum(dtype=np.int64) > np.iinfo(np.int32).max:
        raise ConfigError(
            "with those of --init-from, there are too many n-grams to count. "
            "Lower train.counted_tokens."
        )
    keys = np.insert(first.keys, places[is_new], more_keys[is_new])
    return Counts(keys, np.cumsum(counts, out=counts))


def _without_repeats(keys: NDArray[np.int64]) -> Counts:
    """In place, since the keys are most of the memory. A key's first place is its sum."""
    sums, kept, previous = np.empty(len(keys), np.int32), 0, -1
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        part = keys[start : start + _KEYS_AT_ONCE]
        firsts = np.flatnonzero(np.append(part[0] != previous, part[1:] != part[:-1]))
        previous, new = int(part[-1]), slice(kept, kept + len(firsts))
        keys[new], sums[new], kept = part[firsts], start + firsts, new.stop
    return Counts(keys[:kept], sums[:kept])

"""Counts of a corpus's n-grams, and what they say of the next word, on any device.

An n-gram is one number: its length, a hash of its context, and its last word. So counting is a
sort, and the words that follow a context lie side by side. Contexts whose hashes collide share
their counts, which still add up to a distribution.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nce_lm.errors import ConfigError
from nce_lm.progress import Update, ignore

# Stored counts depend on all of these.
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64
_LENGTH_SHIFT = 60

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


class Evidence(NamedTuple):
    """For each token, from each context of its history. The distributions are on the last axis."""

    masses: Tensor  # of each distribution before it is normalised; 0 if there is none
    probabilities: Tensor  # of the token, under each


class NgramTable:
    """Each context gives two distributions: its words by their counts less one, and all of them
    alike. Every absolute discount is a blend of those two.
    """

    def __init__(
        self, counts: Counts, order: int, end_id: int, vocabulary_size: int, device: torch.device
    ) -> None:
        self.lengths = order - 1  # of contexts
        self.end_id = end_id
        self._size, self._word_mask = vocabulary_size, _word_mask(vocabulary_size)
        self._keys, self._sums = (torch.from_numpy(array).to(device) for array in counts)

    def evidence(self, before: Tensor, words: Tensor, is_counted: Tensor | None = None) -> Evidence:
        """`before` is from `words_before`. A token that `is_counted` is left out of the counts, so
        that training text looks as new text will.
        """
        contexts = context_keys(before, self.end_id, self._size).movedim(0, -1)
        wanted = contexts + words.unsqueeze(-1)
        bounds = torch.stack([contexts, wanted, wanted + 1, contexts + self._word_mask], -1)
        places = torch.searchsorted(self._keys, bounds)
        sums = self._sums[places]
        count, total = sums[..., 2] - sums[..., 1], sums[..., 3] - sums[..., 0]
        kinds = places[..., 3] - places[..., 0]
        if is_counted is not None:
            own = is_counted.unsqueeze(-1).int()
            kinds, count, total = kinds - own * (count == 1), count - own, total - own
        seen = count.clamp(max=1)
        masses = torch.cat([total - kinds, kinds], -1).float()
        return Evidence(masses, torch.cat([count - seen, seen], -1) / masses.clamp(min=1))

    def spread(self, before: Tensor, shares: Tensor, onto: Tensor) -> Tensor:
        """Adds each distribution, times its share, to its history's row of [histories, V]."""
        contexts = context_keys(before, self.end_id, self._size).T.contiguous()
        first, last = (torch.searchsorted(self._keys, contexts + x) for x in (0, self._word_mask))
        kinds, total = (last - first).flatten(), (self._sums[last] - self._sums[first]).flatten()
        context = torch.repeat_interleave(kinds)
        places = (last.flatten() - kinds.cumsum(0))[context]
        places += torch.arange(len(places), device=places.device)
        by_count, alike = (part.flatten() for part in shares.chunk(2, -1))
        repeats = self._sums[places + 1] - self._sums[places] - 1
        masses = (by_count / (total - kinds).clamp(min=1))[context] * repeats
        masses += (alike / kinds.clamp(min=1))[context]
        cells = context // self.lengths, self._keys[places] & self._word_mask
        return onto.index_put_(cells, masses, accumulate=True)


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


def _word_mask(vocabulary_size: int) -> int:
    """The bits of a key that hold the word. No word has them all set."""
    return (1 << vocabulary_size.bit_length()) - 1


def words_before(
    ids: NDArray[np.int32], places: NDArray[np.intp], count: int, end_id: int
) -> NDArray[np.int32]:
    """[count, *places.shape], the latest first. What comes before the text is a line's end."""
    earlier = np.add.outer(-1 - np.arange(count), places)
    return np.where(earlier < 0, end_id, np.asarray(ids).take(earlier, mode="clip"))


def context_keys(before: Tensor, end_id: int, vocabulary_size: int) -> Tensor:
    """The lowest key of each context, from the shortest, given what `words_before` gives.

    No context reaches back beyond the start of its line.
    """
    keys = torch.empty(before.shape, dtype=torch.int64, device=before.device)
    hashed, in_line = torch.zeros_like(keys[0]), torch.ones_like(keys[0])
    hash_mask = (1 << _LENGTH_SHIFT) - 1 - _word_mask(vocabulary_size)
    for index, words in enumerate(before):
        hashed.addcmul_(words + 1, in_line).mul_(_MULTIPLIER)
        hashed.bitwise_xor_(hashed >> 32).mul_(_MULTIPLIER)
        torch.bitwise_and(hashed, hash_mask, out=keys[index]).add_(index << _LENGTH_SHIFT)
        in_line.mul_(words != end_id)
    return keys


def _without_repeats(keys: NDArray[np.int64]) -> Counts:
    """In place, since the keys are most of the memory. A key's first place is its sum."""
    sums, kept, previous = np.empty(len(keys), np.int32), 0, -1
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        part = keys[start : start + _KEYS_AT_ONCE]
        firsts = np.flatnonzero(np.append(part[0] != previous, part[1:] != part[:-1]))
        previous, new = int(part[-1]), slice(kept, kept + len(firsts))
        keys[new], sums[new], kept = part[firsts], start + firsts, new.stop
    return Counts(keys[:kept], sums[:kept])

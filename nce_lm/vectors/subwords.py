"""A word as a bag of rows: its own, and one for each of its character n-grams."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Array, Floats, Ids, Indices

MAX_NGRAMS = 2_000_000

# Stored models depend on these: they are 64-bit FNV-1a's, applied to code points.
_BASIS, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_BLOCK_WORDS = 1024


class Bags(NamedTuple):
    """Word w has rows[starts[w]:starts[w + 1]]."""

    starts: Ids
    rows: Ids

    @classmethod
    def of(cls, owners: Indices, rows: Array, words: int, own_rows: bool) -> "Bags":
        """From each n-gram's word and row, or -1. With `own_rows`, word w also has row w, and the
        n-grams' rows come after the words'.
        """
        owners, rows = owners[rows >= 0], rows[rows >= 0]
        if own_rows:
            own = np.arange(words)
            owners, rows = np.append(own, owners), np.append(own, rows + words)
        starts = np.append(0, np.bincount(owners, minlength=words).cumsum())
        return cls(starts.astype(np.int32), rows[owners.argsort(kind="stable")].astype(np.int32))

    def totals(self, counts: Array) -> Array:
        """For each row, the sum over the words that have it."""
        return np.bincount(self.rows, np.repeat(counts, np.diff(self.starts)))

    def sums(self, table: Floats) -> tuple[Floats, Floats]:
        """Of each bag's rows, and their number as a column."""
        sizes = np.diff(self.starts).astype(np.float32)[:, None]
        return self.means(table) * sizes, sizes

    def means(self, table: Floats) -> Floats:
        """Zeros for an empty bag."""
        sizes = np.diff(self.starts)
        sums = np.zeros((len(sizes), table.shape[1]), np.float32)
        for first in range(0, len(sizes), _BLOCK_WORDS):
            words = first + np.flatnonzero(sizes[first : first + _BLOCK_WORDS])
            for place in range(sizes[words].max(initial=0)):
                words = words[sizes[words] > place]
                sums[words] += table[self.rows[self.starts[words] + place]]
        sums /= np.maximum(sizes, 1)[:, None]
        return sums


class Subwords(NamedTuple):
    """The n-grams that have rows. Unlike fastText's buckets, no two share one, and an n-gram that
    was never trained adds nothing to a new word.
    """

    lengths: range
    keys: NDArray[np.uint64]  # their hashes, in order

    @classmethod
    def of(cls, words: Sequence[str], lengths: range) -> "Subwords":
        """If there are too many, those that the most words have."""
        keys, counts = np.unique(ngrams_of(words, lengths)[1], return_counts=True)
        if len(keys) > MAX_NGRAMS:
            keys = keys[np.sort(np.argsort(-counts, kind="stable")[:MAX_NGRAMS])]
        return cls(lengths, keys)

    def with_ngrams_of(self, words: Sequence[str]) -> "Subwords":
        return self._replace(keys=np.union1d(self.keys, self.of(words, self.lengths).keys))

    def rows_of(self, words: Sequence[str]) -> tuple[Indices, Indices]:
        """The word and the row of each n-gram, or -1 if it has none."""
        owners, keys = ngrams_of(words, self.lengths)
        order = keys.argsort()  # a search in order stays in the cache
        rows = np.empty(len(keys), np.intp)
        rows[order] = self.keys.searchsorted(keys[order])
        return owners, np.where(np.append(self.keys, np.uint64(0))[rows] == keys, rows, -1)

    def bags(self, words: Sequence[str], *, own_rows: bool) -> Bags:
        return Bags.of(*self.rows_of(words), len(words), own_rows)


def _add_code(hashes: Array, codes: NDArray[np.uint32]) -> Array:
    return np.asarray((hashes ^ codes) * _PRIME)


def ngrams_of(
    words: Sequence[str],
    lengths: range,
    basis: np.unsignedinteger[Any] = _BASIS,
    add_code: Callable[[Array, NDArray[np.uint32]], Array] = _add_code,
) -> tuple[Indices, Array]:
    """The word and the hash of each n-gram of each "<word>"."""
    text = "".join(f"<{word}>" for word in words) if lengths else ""
    codes = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
    owner_of = np.repeat(np.arange(len(words)), [len(word) + 2 if text else 0 for word in words])
    hashes = np.full(len(codes), basis)
    owners, keys = [owner_of[:0]], [hashes[:0]]
    for length in range(1, lengths.stop):
        last_codes, last_owners = codes[length - 1 :], owner_of[length - 1 :]
        hashes = add_code(hashes[: len(last_codes)], last_codes)
        if length in lengths:
            inside = owner_of[: len(last_owners)] == last_owners
            owners.append(last_owners[inside])
            keys.append(hashes[inside])
    return np.concatenate(owners), np.concatenate(keys)

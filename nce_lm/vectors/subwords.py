"""A word as a bag of rows: its own, and one for each of its character n-grams."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_NGRAMS = 2_000_000

# Stored models depend on these: they are 64-bit FNV-1a's, applied to code points.
_BASIS, _PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
_BLOCK_WORDS = 4096


class Bags(NamedTuple):
    """Word w has rows[starts[w]:starts[w + 1]]."""

    starts: NDArray[np.int32]
    rows: NDArray[np.int32]

    def means(self, table: NDArray[np.float32]) -> NDArray[np.float32]:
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
        keys, counts = np.unique(_ngrams(words, lengths)[1], return_counts=True)
        if len(keys) > MAX_NGRAMS:
            keys = keys[np.sort(np.argsort(-counts, kind="stable")[:MAX_NGRAMS])]
        return cls(lengths, keys)

    def bags(self, words: Sequence[str], *, own_rows: bool) -> Bags:
        """With `own_rows`, word w also has row w, and the n-grams' rows come after the words'."""
        owners, keys = _ngrams(words, self.lengths)
        rows = self.keys.searchsorted(keys)
        known = np.append(self.keys, np.uint64(0))[rows] == keys
        owners, rows = owners[known], rows[known]
        if own_rows:
            own = np.arange(len(words))
            owners, rows = np.append(own, owners), np.append(own, rows + len(words))
        starts = np.append(0, np.bincount(owners, minlength=len(words)).cumsum())
        return Bags(starts.astype(np.int32), rows[owners.argsort(kind="stable")].astype(np.int32))


def _ngrams(words: Sequence[str], lengths: range) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """The word and the hash of each n-gram of each "<word>"."""
    text = "".join(f"<{word}>" for word in words) if lengths else ""
    codes = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
    owner_of = np.repeat(np.arange(len(words)), [len(word) + 2 if text else 0 for word in words])
    hashes = np.full(len(codes), _BASIS)
    owners, keys = [owner_of[:0]], [hashes[:0]]
    for length in range(1, lengths.stop):
        last_codes, last_owners = codes[length - 1 :], owner_of[length - 1 :]
        hashes = (hashes[: len(last_codes)] ^ last_codes) * _PRIME
        if length in lengths:
            inside = owner_of[: len(last_owners)] == last_owners
            owners.append(last_owners[inside])
            keys.append(hashes[inside])
    return np.concatenate(owners), np.concatenate(keys)

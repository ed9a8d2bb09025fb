"""Counts as a trie of packed columns, at under four bytes for each n-gram.

Level k holds the n-grams of k + 1 words in dictionary order, so the words that follow a context lie
side by side in the next level. Level 0 has every word of the vocabulary, at its id. The columns are
  words   each n-gram's last word
  firsts  where its followers start in the next level
  sums    the running sum of the counts, so that one subtraction gives a count or a context's
          total. Above level 0, each count goes in less one, since most are 1.

A trie `is_whole` if every context's count is the total of its followers', which saves reading that.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nce_lm.errors import NceLmError
from nce_lm.ngrams.evidence import NONE, Counts, Found, Ngrams, Numbers
from nce_lm.stored.tensors import Arrays
from nce_lm.workers import cached_property

# Compiled code sees a trie as a row of these for each level, and then the columns' addresses.
SIZE, BEFORE, WIDTH, IS_WHOLE, WORDS, FIRSTS, SUMS, LEVEL_FIELDS = 0, 1, 2, 3, 5, 6, 8, 10
COLUMNS = [f"{name}.{part}" for name in ("words", "firsts", "sums") for part in ("heads", "bits")]
_LISTED_AT_ONCE = 1 << 18


class Trie(Counts):
    """Its compiled code is imported late, since the scorer has a copy and needs no numba."""

    def __init__(self, arrays: Arrays, end_id: int) -> None:
        """Raises ValueError if reading a column could leave its memory."""
        _check_layout(arrays)
        self.arrays, self.end_id, self.floors = arrays, end_id, arrays["floors"]
        self.sizes: list[int] = arrays["sizes"].tolist()
        self.order, self.size, self.ngrams = len(self.sizes), self.sizes[0], sum(self.sizes[1:])
        self.levels = np.array(
            [
                [size, sum(self.sizes[:level]), word_width(self.size), arrays["is_whole"][0]]
                + [arrays[f"{level}.{column}"].ctypes.data for column in COLUMNS]
                for level, size in enumerate(self.sizes)
            ]
        )

    @property
    def byte_count(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @cached_property
    def checked_levels(self) -> Numbers:
        """For walking all of it. A look-up stays within bounds whatever the numbers are, so that
        scoring need not wait for this.
        """
        from nce_lm.ngrams.search import is_sound

        if not is_sound(self.levels):
            raise NceLmError(
                "the model's n-gram counts are damaged: they are out of order. Copy it again, or "
                "train anew."
            )
        return self.levels

    def look_up(self, ids: NDArray[np.int32]) -> Found:
        from nce_lm.ngrams.search import FIELDS, look_up

        found = np.empty((len(ids) + 1, self.order - 1, FIELDS), np.int64)
        look_up(self.levels, np.append(self.end_id, ids).astype(np.int32), self.end_id, found)
        return Found(*found[1:].T)

    def followers(self, context: int) -> tuple[Numbers, Numbers]:
        from nce_lm.ngrams.search import followers

        level = int(self.levels[:, BEFORE].searchsorted(context, "right")) - 1
        words, counts = followers(self.levels, level, context - self.levels[level, BEFORE])
        return words, counts

    def listed(self, order: int | None = None) -> Iterator[Ngrams]:
        return (ngrams for ngrams, _ in self.numbered(order))

    def pairs(self) -> tuple[Numbers, Numbers]:
        """Each bigram as its first word · V + its second, and its count."""
        words, counts = (
            np.concatenate(x, -1) for x in zip(*(x for x, _ in self.numbered(2)), strict=True)
        )
        is_pair = words[1] != NONE
        return (words[0].astype(np.int64) * self.size + words[1])[is_pair], counts[is_pair]

    def numbered(self, order: int | None = None) -> Iterator[tuple[Ngrams, Numbers]]:
        """Those of up to that many words, each with its number: the shortest have the lowest."""
        from nce_lm.ngrams.search import list_ngrams

        levels = self.checked_levels[:order]
        cursors = np.zeros(len(levels), np.int64)
        while cursors.sum() < levels[:, SIZE].sum():
            count = min(levels[:, SIZE].sum() - cursors.sum(), _LISTED_AT_ONCE)
            words = np.full((len(levels), count), NONE, np.int32)
            counts, numbers = np.empty((2, count), np.int64)
            list_ngrams(levels, cursors, words, counts, numbers)
            yield Ngrams(words, counts), numbers


def word_width(size: int) -> int:
    return max(size - 1, 1).bit_length()


def _check_layout(arrays: Arrays) -> None:
    """See `packing`: each block of 64 numbers needs its head, and as many words as its width."""
    sizes = arrays["sizes"].tolist()
    is_sound = all(x.dtype == np.int64 and x.ndim == 1 for x in arrays.values())
    is_sound = is_sound and min(sizes) >= 0 and len(arrays["floors"]) == len(sizes) + 1
    for level, size in enumerate(sizes if is_sound else ()):
        blocks = size // 64 + 1
        is_sound &= not level or len(arrays[f"{level}.words.bits"]) > blocks * word_width(sizes[0])
        for column in ("firsts", "sums"):
            starts = arrays[f"{level}.{column}.heads"].view(np.uint32)[::2]
            is_sound &= len(starts) > blocks and starts[-1] < len(arrays[f"{level}.{column}.bits"])
            is_sound &= np.diff(starts).max(initial=0) <= 32 and starts[0] == 0
            is_sound &= starts.max(initial=0) == starts[-1]
    if not is_sound:
        raise ValueError("its columns do not fit each other")

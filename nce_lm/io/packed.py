"""Holds many texts in one block of bytes, so that Python need not handle them one by one."""

import io
from collections.abc import Iterator, Sequence
from typing import Self, overload

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Indices


class PackedTexts(Sequence[bytes]):
    """A sequence of texts that lie end to end in `data`. `ends` has the offset just after each.

    Cleaning can often tell that they have no invisible characters, as normalising.py defines those.
    Then `may_have_invisibles` is false, which saves a search.
    """

    def __init__(self, data: bytes, ends: Indices, may_have_invisibles: bool = True) -> None:
        self.data = data
        self.ends = ends
        self.may_have_invisibles = may_have_invisibles

    @classmethod
    def from_texts(cls, texts: Sequence[bytes]) -> Self:
        return cls(b"".join(texts), np.fromiter(map(len, texts), np.intp, len(texts)).cumsum())

    @classmethod
    def from_unended(cls, texts: Sequence[bytes]) -> Self:
        """Return the texts with an LF added to each."""
        sizes = np.fromiter(map(len, texts), np.intp, len(texts)) + 1
        return cls(b"\n".join([*texts, b""]), sizes.cumsum())

    @classmethod
    def from_lines(cls, data: bytes) -> Self:
        """Return each line of the data as a text, with its LF. The last line must have one too."""
        return cls(data, core.find_line_ends(data))

    @property
    def offsets(self) -> Indices:
        """The start of each text, and then the end of the last."""
        return np.concatenate([[0], self.ends])

    @property
    def sizes(self) -> Indices:
        sizes = self.ends.copy()
        sizes[1:] -= self.ends[:-1]
        return sizes

    def __len__(self) -> int:
        return len(self.ends)

    def __iter__(self) -> Iterator[bytes]:
        return map(io.BytesIO(self.data).read, self.sizes.tolist())

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return self.select(np.arange(len(self))[index])
        index = range(len(self))[index]  # This counts a negative index from the end.
        start = self.ends[index - 1] if index > 0 else 0
        return self.data[start : self.ends[index]]

    def select(self, indices: Indices) -> list[bytes]:
        """Return the texts that have those indices."""
        data = self.data
        starts = self.offsets[indices].tolist()
        ends = self.ends[indices].tolist()
        return [data[start:end] for start, end in zip(starts, ends, strict=True)]

    def subrange(self, first: int, end: int) -> "PackedTexts":
        """Return the texts from index `first` up to `end`, of which there is at least one."""
        start = self.ends[first - 1] if first > 0 else 0
        return PackedTexts(self.data[start : self.ends[end - 1]], self.ends[first:end] - start)

    def replace(self, indices: Indices, new_texts: Sequence[bytes]) -> "PackedTexts":
        """Return a copy that has the new texts at those indices, which must be in order."""
        view = memoryview(self.data)
        gap_starts = [0, *self.ends[indices].tolist()]
        gap_ends = [*self.offsets[indices].tolist(), len(self.data)]
        pieces: list[bytes | memoryview] = []
        for start, end, text in zip(gap_starts, gap_ends, [*new_texts, b""], strict=True):
            pieces += (view[start:end], text)
        sizes = self.sizes
        sizes[indices] = list(map(len, new_texts))
        return PackedTexts(b"".join(pieces), sizes.cumsum())

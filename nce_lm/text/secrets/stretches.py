"""Stretches of a text, and the lines that they are in."""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Doubles, Ids, Integers
from nce_lm.io.clean import split_chunks

# A longer line counts as several, since it may be a whole corpus.
LONGEST_LINE_BYTES = 1 << 15

_SHORTEST_CUT_BYTES = 256


class Stretches(NamedTuple):
    """Parts of a text or of an array. Each runs from its start up to, but without, its end."""

    starts: Integers
    ends: Integers

    @property
    def lengths(self) -> Integers:
        return self.ends - self.starts

    def only(self, chosen: Booleans | Integers | slice) -> "Stretches":
        return Stretches(self.starts[chosen], self.ends[chosen])

    def texts(self, text: bytes) -> list[bytes]:
        return [text[a:b] for a, b in zip(self.starts.tolist(), self.ends.tolist(), strict=True)]

    def offsets(self) -> Integers:
        """Return every offset that they cover."""
        lengths = self.lengths
        shifts: Integers = (self.ends - lengths.cumsum()).repeat(lengths)
        return shifts + np.arange(len(shifts))

    def totals(self, values: Array) -> Doubles:
        """Add up over each stretch, given a value for each of the `offsets`."""
        owners = np.arange(len(self.starts)).repeat(self.lengths)
        return np.bincount(owners, values, len(self.starts)).astype(np.float64)

    def mask(self, size: int) -> Booleans:
        """Return whether they cover each offset of a text of that size. They must be in order."""
        edges = np.column_stack([self.starts, self.ends]).ravel()
        lengths = np.diff(edges, prepend=0, append=size)
        is_covered: Booleans = np.arange(len(lengths)) % 2 == 1
        return is_covered.repeat(lengths)


class Found(NamedTuple):
    """Stretches that may be secrets. Those with higher scores are likelier to be."""

    starts: Integers
    ends: Integers
    scores: Doubles

    @classmethod
    def nothing(cls) -> "Found":
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))

    @classmethod
    def joined(cls, parts: list["Found"]) -> "Found":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Excerpt:
    """Some stretches of a text, each on a line of its own."""

    def __init__(self, data: Array, stretches: Stretches) -> None:
        """Each stretch must be followed by an ASCII character that is in no other stretch."""
        source = Stretches(stretches.starts, stretches.ends + 1)
        self._ends = source.lengths.cumsum()
        self._shifts = source.ends - self._ends
        chosen = data[source.mask(len(data))]
        chosen[self._ends - 1] = ord("\n")
        self.text: bytes = chosen.tobytes()

    def in_whole_text(self, found: Found) -> Found:
        """Translate offsets in the excerpt to those in the text that it was taken from."""
        shifts = self._shifts[self._ends.searchsorted(found.starts, "right")]
        return Found(found.starts + shifts, found.ends + shifts, found.scores)


def runs_of(flags: Booleans) -> Stretches:
    """Return the runs of true values."""
    padded = np.concatenate([[False], flags, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    return Stretches(edges[::2], edges[1::2])


def with_long_lines_cut(sample: bytes) -> bytes:
    """Make several lines of any that is very long, or that is most of the sample.

    What is learnt from a sample must be in two of its lines, so one line alone would teach nothing.
    """
    longest = min(max(len(sample) // 2, _SHORTEST_CUT_BYTES), LONGEST_LINE_BYTES)
    chunks = split_chunks([sample], longest)
    return b"".join(chunk.data if chunk.closes_line else chunk.data + b"\n" for chunk in chunks)


def lines_at(text: bytes, offsets: Integers) -> Integers:
    """Name the line at each offset of a text, by where that line starts."""
    if not len(offsets):
        return offsets
    line_starts = np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1)
    starts: Integers = line_starts[line_starts.searchsorted(offsets, "right") - 1]
    return offsets - (offsets - starts) % LONGEST_LINE_BYTES


def in_several_lines(numbers: Ids | Integers, lines: Integers) -> Booleans:
    """For each number from 0 up, return whether it occurs in more than one line."""
    size = numbers.max(initial=-1) + 1
    some_line = np.zeros(size, np.int64)
    some_line[numbers] = lines
    return np.bincount(numbers[lines != some_line[numbers]], minlength=size) > 0

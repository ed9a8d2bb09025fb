"""Arrays of spans in a text, and the lines that they are in."""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Doubles, Ids, Integers
from nce_lm.io.chunks import split_chunks

# A longer line counts as several, since it may be a whole corpus.
MAX_LINE_BYTES = 1 << 15

# `cut_long_lines` leaves a line of this size whole, however small the sample is.
_MIN_CUT_BYTES = 256


class Spans(NamedTuple):
    """Ranges of a text or of an array. Each includes its start, and excludes its end."""

    starts: Integers
    ends: Integers

    @property
    def lengths(self) -> Integers:
        return self.ends - self.starts

    def select(self, chosen: Booleans | Integers | slice) -> "Spans":
        """Return the spans that a mask, some indices or a slice picks."""
        return Spans(self.starts[chosen], self.ends[chosen])

    def texts(self, text: bytes) -> list[bytes]:
        """Return the bytes that each span covers."""
        bounds = zip(self.starts.tolist(), self.ends.tolist(), strict=True)
        return [text[start:end] for start, end in bounds]

    def offsets(self) -> Integers:
        """Return every offset that the spans cover, one span after another."""
        lengths = self.lengths
        # For each offset, how far it is from its own position in the result.
        shifts: Integers = (self.ends - lengths.cumsum()).repeat(lengths)
        return shifts + np.arange(len(shifts))

    def totals(self, values: Array) -> Doubles:
        """Return the sum over each span, given a value for each of the `offsets`."""
        span_indices = np.arange(len(self.starts)).repeat(self.lengths)
        return np.bincount(span_indices, values, len(self.starts)).astype(np.float64)

    def mask(self, size: int) -> Booleans:
        """Return whether they cover each offset of a text of that size. They must be in order."""
        boundaries = np.column_stack([self.starts, self.ends]).ravel()
        lengths = np.diff(boundaries, prepend=0, append=size)
        # Gaps and spans alternate, starting with a gap.
        is_covered: Booleans = np.arange(len(lengths)) % 2 == 1
        return is_covered.repeat(lengths)


class ScoredSpans(NamedTuple):
    """Spans that may be secrets. Those with higher scores are likelier to be."""

    starts: Integers
    ends: Integers
    scores: Doubles

    @classmethod
    def empty(cls) -> "ScoredSpans":
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))

    @classmethod
    def concatenate(cls, batches: list["ScoredSpans"]) -> "ScoredSpans":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


class Excerpt:
    """Some spans of a text, copied into a shorter text in which each is a line of its own."""

    def __init__(self, data: Array, spans: Spans) -> None:
        """Each span must be followed by an ASCII character that is in no other span."""
        # That character is copied too, and becomes the line break.
        source = Spans(spans.starts, spans.ends + 1)
        self._line_ends = source.lengths.cumsum()
        self._shifts = source.ends - self._line_ends
        copied = data[source.mask(len(data))]
        copied[self._line_ends - 1] = ord("\n")
        self.text: bytes = copied.tobytes()

    def map_to_whole_text(self, spans: ScoredSpans) -> ScoredSpans:
        """Translate offsets in the excerpt to those in the text that it was taken from."""
        shifts = self._shifts[self._line_ends.searchsorted(spans.starts, "right")]
        return ScoredSpans(spans.starts + shifts, spans.ends + shifts, spans.scores)


def find_runs(flags: Booleans) -> Spans:
    """Return the runs of true values."""
    padded = np.concatenate([[False], flags, [False]])
    boundaries = np.flatnonzero(padded[1:] != padded[:-1])
    return Spans(boundaries[::2], boundaries[1::2])


def cut_long_lines(sample: bytes) -> bytes:
    """Make several lines of any that is very long, or that is most of the sample.

    What is learnt from a sample must be in two of its lines, so one line alone would teach nothing.
    """
    max_bytes = min(max(len(sample) // 2, _MIN_CUT_BYTES), MAX_LINE_BYTES)
    chunks = split_chunks([sample], max_bytes)
    return b"".join(chunk.data if chunk.closes_line else chunk.data + b"\n" for chunk in chunks)


def find_line_starts(text: bytes, offsets: Integers) -> Integers:
    """Return the start of the line that each offset is in, which serves to identify that line.

    A very long line counts as a new one after every `MAX_LINE_BYTES`.
    """
    if not len(offsets):
        return offsets
    line_starts = np.append(0, np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1)
    starts: Integers = line_starts[line_starts.searchsorted(offsets, "right") - 1]
    return offsets - (offsets - starts) % MAX_LINE_BYTES


def occurs_in_several_lines(ids: Ids | Integers, line_starts: Integers) -> Booleans:
    """For each id from 0 up, return whether it occurs in more than one line.

    `ids[i]` occurs in the line that starts at `line_starts[i]`.
    """
    num_ids = ids.max(initial=-1) + 1
    # Note any one of each id's lines, and look for an occurrence in another.
    noted_lines = np.zeros(num_ids, np.int64)
    noted_lines[ids] = line_starts
    is_in_another_line = line_starts != noted_lines[ids]
    return np.bincount(ids[is_in_another_line], minlength=num_ids) > 0

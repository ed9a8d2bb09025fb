"""Documents of clean text in a file, and how a sample of them is taken.

Tokenizers and held-out text both start from this form. cleaning.py defines clean text.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nce_lm.io.chunks import MAX_CHARACTER_BYTES, find_safe_cut

_BLOCK_BYTES = 1 << 20
# A sample may cut a line that is longer than this, and looks this far for a word to cut it before.
# Both were chosen by judgement.
_LONG_LINE_BYTES = 1 << 14
_WORD_SEARCH_BYTES = 128


class Span(NamedTuple):
    """The bytes of a file from `start` up to, but not including, `end`."""

    start: int
    end: int


@dataclass(frozen=True)
class CleanText:
    """A view of some spans of an open file of clean text.

    Each span is a document: a model's history never runs from one into the next. The spans are in
    order and do not overlap. Several views, such as training and held-out text, can share one file.
    """

    file: BinaryIO
    spans: list[Span]

    @classmethod
    @contextmanager
    def load(cls, path: Path, lengths: Iterable[int]) -> Iterator["CleanText"]:
        """Open a file that `save` wrote, given the documents' lengths that it returned."""
        with path.open("rb") as file:
            boundaries = accumulate(lengths, initial=0)
            yield cls(file, [Span(start, end) for start, end in pairwise(boundaries)])

    @property
    def size(self) -> int:
        """The total length of the documents, in bytes."""
        return sum(end - start for start, end in self.spans)

    def read(self, start: int, length: int) -> bytes:
        """Return bytes from an offset in the file, whether or not they are in a document."""
        self.file.seek(start)
        return self.file.read(length)

    def documents(self) -> Iterator[Iterator[bytes]]:
        """Yield each document as an iterator over blocks of bytes, the last of which ends in LF."""
        return map(self._read_document, self.spans)

    def blocks(self) -> Iterator[bytes]:
        """Yield the blocks of all the documents, with nothing to mark where a document ends."""
        return (block for document in self.documents() for block in document)

    def save(self, path: Path) -> list[int]:
        """Write the documents, and return their lengths, which the file itself does not show."""
        with path.open("wb") as file:
            return [sum(map(file.write, document)) for document in self.documents()]

    def digest(self) -> str:
        """Return a SHA-256 of the text and of its division into documents."""
        import hashlib  # It is slow to import, and scoring does not need it.

        digest = hashlib.sha256()
        for document in self.documents():
            for block in document:
                digest.update(block)
            digest.update(b"\n")  # This makes a blank line, which no document contains.
        return digest.hexdigest()

    def sample(self, max_bytes: int, num_blocks: int) -> "CleanText":
        """Return at most `max_bytes`, in up to `num_blocks` spans spread evenly over the file.

        The file is divided into `num_blocks` equal sections, and a span is taken from the middle of
        each. Both its ends move forward to the start of a line or, in a very long line, of a word.
        If that makes the span too long, the following ones are shortened or skipped to make up.

        The gaps in this view are not avoided. So a sample of what `without` returns may include
        some of the text that was left out.
        """
        if self.size <= max_bytes:
            return self
        file_size = self.spans[-1].end
        span_size = max_bytes // num_blocks
        # A line is cut if it is longer than the sample, or is most of the file, or is very long.
        max_line_search = min(max_bytes, file_size // 2, _LONG_LINE_BYTES)
        spans: list[Span] = []
        remaining_bytes = max_bytes
        for index in range(num_blocks):
            reserved_for_later_spans = (num_blocks - 1 - index) * span_size
            wanted_size = remaining_bytes - reserved_for_later_spans
            if wanted_size <= 0:
                continue
            section_middle = (2 * index + 1) * file_size // (2 * num_blocks)
            previous_end = spans[-1].end if spans else 0
            ideal_start = max(previous_end, section_middle - span_size // 2)
            start = self._next_boundary(ideal_start, max_line_search)
            end = self._next_boundary(start + wanted_size, max_line_search)
            if end - start > remaining_bytes:
                end = self._shortened_end(start, remaining_bytes, may_cut_line=not spans)
            if start < end:
                spans.append(Span(start, end))
                remaining_bytes -= end - start
        return replace(self, spans=spans)

    def without(self, part: "CleanText") -> "CleanText":
        """Return the text outside another view of this file. A gap splits a document in two."""
        spans = []
        for start, end in self.spans:
            for gap in part.spans:
                if gap.start < end and start < gap.end:
                    spans.append(Span(start, gap.start))
                    start = gap.end
            spans.append(Span(start, end))
        return replace(self, spans=[span for span in spans if span.start < span.end])

    def _next_boundary(self, offset: int, max_distance: int) -> int:
        """Return the first start of a line from `offset` on or, if that is too far, of a word."""
        file_size = self.spans[-1].end
        offset = min(offset, file_size)
        if offset == 0:
            return 0
        # Reading from the previous byte finds a line that starts exactly at the offset.
        distance = self.read(offset - 1, max_distance).find(b"\n")
        if distance >= 0:
            return offset + distance
        return self._find_word_start(offset, min(offset + _WORD_SEARCH_BYTES, file_size))

    def _shortened_end(self, start: int, max_length: int, may_cut_line: bool) -> int:
        """Return the end of the whole lines from `start` that fit in `max_length` bytes.

        If not even one fits, that is `start`. With `may_cut_line`, a part of the line is then
        taken, since that is better than an empty sample.
        """
        length = self.read(start, max_length).rfind(b"\n") + 1
        if length == 0 and may_cut_line:
            return self._find_word_start(start + max_length // 2, start + max_length - 1)
        return start + length

    def _find_word_start(self, low: int, high: int) -> int:
        """Return the start of a word, or else of a character, between those offsets.

        If the file ends between them, return its end.
        """
        length = high - low
        data = self.read(low, length + MAX_CHARACTER_BYTES)
        if len(data) <= length:
            return self.spans[-1].end
        cut = find_safe_cut(data, 0, length)
        if data[cut] in b" \n":
            cut += 1
        return low + cut

    def _read_document(self, span: Span) -> Iterator[bytes]:
        """Yield a span in blocks. One that was cut out of a long line is given an LF at its end."""
        for start in range(span.start, span.end, _BLOCK_BYTES):
            block = self.read(start, min(_BLOCK_BYTES, span.end - start))
            is_last = start + _BLOCK_BYTES >= span.end
            if is_last and not block.endswith(b"\n"):
                block = block.removesuffix(b" ") + b"\n"
            yield block

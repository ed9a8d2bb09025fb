"""Clean text, the one form that tokenizers and held-out text start from, and how it is cut.

It is UTF-8 in NFC, with single spaces between words and LF after every line. It has no blank
lines, no byte-order marks, and no `<s>` or `</s>` at the ends of lines.
"""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap
from pathlib import Path
from typing import BinaryIO, NamedTuple

START = "<s>"
END = "</s>"
# Tokenizers end a line with this, so that a literal END inside a line is just an unknown word.
LINE_END = "\n"
# Stands for a space in a token, so that no token holds white space.
SPACE = "▁"

_BLOCK_BYTES = 1 << 20
_LONG_LINE_BYTES = 1 << 14  # a sample may cut a longer line


class Chunk(NamedTuple):
    """Either whole lines, or a piece of one long line."""

    data: bytes
    opens_line: bool = True
    closes_line: bool = True


def split_chunks(blocks: Iterable[bytes], size: int) -> Iterator[Chunk]:
    """Chunks of at most `size` bytes. Only a line longer than that is cut, at places that depend
    on nothing but the line. No piece is tiny, so `<s>` and `</s>` stay with their neighbours.
    """
    rest, opens = b"", True
    for block in blocks:
        data, start = rest + block, 0
        while True:
            find = data.rfind if opens else data.find
            if end := find(b"\n", start, start + size) + 1:
                yield Chunk(data[start:end], opens)
                opens = True
            elif len(data) - start >= size:
                end = _safe_cut(data, start + size // 4, start + size // 2)
                yield Chunk(data[start:end], opens, closes_line=False)
                opens = False
            else:
                break
            start = end
        rest = data[start:]
    if rest:
        yield Chunk(rest + b"\n", opens)


def holds(text: bytes, part: bytes) -> bool:
    """One byte is far quicker to look for."""
    return part[:1] in text and part in text


def _safe_cut(data: bytes, low: int, high: int) -> int:
    """Where to cut between those offsets: before the last white space if there is one, or else
    near the middle, before a character that NFC cannot join to the one in front of it.
    """
    if (space := max(data.rfind(blank, low, high) for blank in (b" ", b"\t", b"\r"))) >= 0:
        return space
    middle = (low + high) // 2
    starts = [at for at in range(middle, min(high, middle + 256)) if data[at] & 0xC0 != 0x80]
    for at in starts:
        if not _joins_backwards(data[at : at + 4].decode(errors="replace")[0]):
            return at
    return starts[0] if starts else middle


def _joins_backwards(character: str) -> bool:
    is_hangul_vowel_or_tail = "\u1160" <= character <= "\u11ff"
    return is_hangul_vowel_or_tail or unicodedata.category(character).startswith("M")


class Span(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True)
class CleanText:
    """In a file. Each span is a document: a history never runs from one into the next."""

    file: BinaryIO
    spans: list[Span]

    @classmethod
    @contextmanager
    def load(cls, path: Path, lengths: Iterable[int]) -> Iterator["CleanText"]:
        """Opens what `save` wrote, given what it returned."""
        with path.open("rb") as file:
            yield cls(file, list(starmap(Span, pairwise([0, *accumulate(lengths)]))))

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.spans)

    def read(self, start: int, length: int) -> bytes:
        self.file.seek(start)
        return self.file.read(length)

    def documents(self) -> Iterator[Iterator[bytes]]:
        """The blocks of each document. One that was cut out of a line is made a line."""
        return map(self._blocks, self.spans)

    def blocks(self) -> Iterator[bytes]:
        return (block for document in self.documents() for block in document)

    def save(self, path: Path) -> list[int]:
        """Returns the length of each document, which the file itself does not show."""
        with path.open("wb") as file:
            return [sum(map(file.write, document)) for document in self.documents()]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for document in self.documents():
            for block in document:
                digest.update(block)
            digest.update(b"\n")  # a blank line, which no document holds
        return digest.hexdigest()

    def sample(self, budget: int, parts: int) -> "CleanText":
        """At most `budget` bytes, in up to `parts` blocks spread evenly over the whole file."""
        if self.size <= budget:
            return self
        total = self.spans[-1].end
        block = budget // parts
        long_line = min(budget, total // 2, _LONG_LINE_BYTES)
        spans: list[Span] = []
        left = budget
        for part in range(parts):
            # Long lines overdraw a block's share, and the next blocks make up for it.
            share = left - (parts - 1 - part) * block
            middle = (2 * part + 1) * total // (2 * parts)
            if share > 0:
                after = spans[-1].end if spans else 0
                start = self._boundary(max(after, middle - block // 2), long_line)
                end = self._boundary(start + share, long_line)
                if end - start > left:
                    end = start + self.read(start, left).rfind(b"\n") + 1
                    if end == start and not spans:  # better part of a line than nothing
                        end = self._word_start(start + left // 2, start + left - 1)
                if start < end:
                    spans.append(Span(start, end))
                    left -= end - start
        return replace(self, spans=spans)

    def without(self, part: "CleanText") -> "CleanText":
        spans = []
        for start, end in self.spans:
            for hole in part.spans:
                if hole.start < end and start < hole.end:
                    spans.append(Span(start, hole.start))
                    start = hole.end
            spans.append(Span(start, end))
        return replace(self, spans=[span for span in spans if span.start < span.end])

    def _boundary(self, offset: int, reach: int) -> int:
        """The next start of a line or, if none is within reach, the start of a word near by."""
        offset = min(offset, self.spans[-1].end)
        data = self.read(offset - 1, reach) if offset else b"\n"
        if (newline := data.find(b"\n")) >= 0:
            return offset + newline
        return self._word_start(offset, min(offset + 128, self.spans[-1].end))

    def _word_start(self, low: int, high: int) -> int:
        data = self.read(low, high - low + 4)
        if len(data) <= high - low:
            return self.spans[-1].end
        cut = _safe_cut(data, 0, high - low)
        return low + cut + (data[cut] in b" \n")

    def _blocks(self, span: Span) -> Iterator[bytes]:
        for start in range(span.start, span.end, _BLOCK_BYTES):
            block = self.read(start, min(_BLOCK_BYTES, span.end - start))
            if start + _BLOCK_BYTES >= span.end and not block.endswith(b"\n"):
                block = block.removesuffix(b" ") + b"\n"
            yield block

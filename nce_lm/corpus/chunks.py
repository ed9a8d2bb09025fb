"""Cuts a stream of UTF-8 into chunks that can be worked on apart."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple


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
                end = safe_cut(data, start + size // 4, start + size // 2)
                yield Chunk(data[start:end], opens, closes_line=False)
                opens = False
            else:
                break
            start = end
        rest = data[start:]
    if rest:
        yield Chunk(rest + b"\n", opens)


def safe_cut(data: bytes, low: int, high: int) -> int:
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

"""Cuts a stream of UTF-8 into chunks of bounded size, which workers can process independently."""

import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_CHARACTER_BYTES = 4  # This is the longest character of UTF-8.

# How far to look for a character before which it is safe to cut. Only a run of combining marks far
# longer than any in real text has none.
_CUT_SEARCH_BYTES = 256


class Chunk(NamedTuple):
    """Either one or more whole lines, or a piece of one long line."""

    data: bytes
    opens_line: bool = True  # False if it continues the line of the previous chunk.
    closes_line: bool = True  # False if the next chunk continues its line.


def split_chunks(blocks: Iterable[bytes], size: int) -> Iterator[Chunk]:
    """Regroup blocks of text into chunks of at most `size` bytes. The last line is given an LF.

    Only a line longer than `size` is cut. The cuts depend on nothing but that line, so the pieces
    are the same however the blocks arrive. No piece is tiny, so `<s>` and `</s>` stay with their
    neighbours.
    """
    remainder = b""
    at_line_start = True
    for block in blocks:
        data = remainder + block
        start = 0
        while True:
            if at_line_start:  # Take as many whole lines as fit.
                newline = data.rfind(b"\n", start, start + size)
            else:  # Take only the rest of the line that was cut.
                newline = data.find(b"\n", start, start + size)
            if newline >= 0:
                end = newline + 1
                yield Chunk(data[start:end], opens_line=at_line_start)
                at_line_start = True
            elif len(data) - start >= size:
                end = find_safe_cut(data, start + size // 4, start + size // 2)
                yield Chunk(data[start:end], opens_line=at_line_start, closes_line=False)
                at_line_start = False
            else:
                break
            start = end
        remainder = data[start:]
    if remainder:
        yield Chunk(remainder + b"\n", opens_line=at_line_start)


def find_safe_cut(data: bytes, low: int, high: int) -> int:
    """Return an offset in [low, high) at which a line can be cut without changing its meaning.

    That is the last white space, if there is any. Otherwise it is near the middle, at the start of
    a character that NFC cannot join to the one before it.
    """
    last_space = max(data.rfind(space, low, high) for space in (b" ", b"\t", b"\r"))
    if last_space >= 0:
        return last_space
    middle = (low + high) // 2
    offsets = range(middle, min(high, middle + _CUT_SEARCH_BYTES))
    character_starts = [offset for offset in offsets if not _is_continuation_byte(data[offset])]
    for offset in character_starts:
        character = data[offset : offset + MAX_CHARACTER_BYTES].decode(errors="replace")[0]
        if not _may_join_previous(character):
            return offset
    return character_starts[0] if character_starts else middle


def _is_continuation_byte(byte: int) -> bool:
    """Return whether a byte of UTF-8 is inside a character, and not the first of one."""
    return byte & 0xC0 == 0x80


def _may_join_previous(character: str) -> bool:
    is_hangul_vowel_or_final = "\u1160" <= character <= "\u11ff"
    return is_hangul_vowel_or_final or unicodedata.category(character).startswith("M")

"""Finds the lines that are mostly a copy of an earlier stretch of the text.

A few hashes of each line, chosen as MinHash chooses them, say where it may have come before. The
line is then compared with that place, so chance and common phrases drop nothing. Lengths are in
bits of information, so that they suit any script, and logs as well as prose.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.text.clean import CleanText, Span
from nce_lm.workers import compiled, inlined

Bytes = NDArray[np.uint8]
Numbers = NDArray[np.int64]

COPIED_SHARE = 0.6  # of a near copy's bytes
# Of a run that is looked up, of one that is compared, and the least that a near copy shares.
_BITS = np.array([64, 28, 96])
_LONGEST_RUN = 128
_PIECE, _KEYS, _SLACK = 256, 4, 32  # each piece of a line has that many hashes, and a place
_LONG_LINE = 1 << 14  # bytes. A longer one is judged in parts
_MOST_SLOTS = 1 << 27
_STRETCH = 1 << 22
_PLACE_BITS = 44
_BASE = 0x9E3779B97F4A7C15 - 2**64
_SPACE, _NEWLINE = b" \n"


def near_copies(
    text: CleanText, bits_per_byte: float, lines: int, folder: Path | None
) -> Iterator[tuple[Span, Numbers]]:
    """Each document a stretch at a time, with where each near copy in it starts and ends."""
    text.file.flush()
    data = np.asarray(np.memmap(text.file, np.uint8, "r"))
    lengths = np.ceil(_BITS / max(bits_per_byte, _BITS[0] / _LONGEST_RUN)).astype(np.int64)
    with tempfile.TemporaryFile(dir=folder) as file:  # mapped, as memory may not hold it
        size = min(2 * _KEYS * (lines + text.size // _PIECE), _MOST_SLOTS)
        slots = np.asarray(np.memmap(file, np.int64, "w+", shape=size + _KEYS))
    for start, end in text.spans:
        while start < end:
            stop, found = _find(data[:end], start, min(start + _STRETCH, end), slots, lengths)
            yield Span(start, start := stop), found


@compiled
def _find(
    text: Bytes, start: int, stop: int, slots: Numbers, lengths: Numbers
) -> tuple[int, Numbers]:
    found, count = np.empty(((stop - start) // lengths[2] + 1, 2), np.int64), 0
    hashes, seen = np.empty(_PIECE + 2 * _SLACK, np.int64), np.zeros(1 << 12, np.int64)
    lowest = np.empty(_KEYS, np.int64)
    while start < stop:
        end = start
        while end + 1 < len(text) and text[end] != _NEWLINE:
            if end - start >= _LONG_LINE and (text[end] == _SPACE or end - start >= 2 * _LONG_LINE):
                break
            end += 1
        copied, is_exact, pieces = 0, False, (end - start) // _PIECE + 1
        for piece in range(pieces if end - start >= lengths[2] else 0):
            first = start + (end - start) * piece // pieces
            last = start + (end - start) * (piece + 1) // pieces
            lowest[:] = 2**63 - 1
            for at in range(_hash_runs(text, first, last, lengths[0], hashes)):
                kind = hashes[at] >> 40 & _KEYS - 1
                lowest[kind] = min(lowest[kind], hashes[at] & -_PIECE | at)
            most, tried = 0, 0
            for key in lowest:
                shift = _swap(slots, key, first + (key & _PIECE - 1)) if key < 2**63 - 1 else 0
                if shift > (end - start) // 2 and abs(shift - tried) > _SLACK:
                    tried, low = shift, max(first - shift - _SLACK, 0)
                    high = min(last - shift + _SLACK, start)
                    most = max(
                        most, _shared(text, low, high, first, last, lengths[1], hashes, seen)
                    )
                    is_exact = is_exact or _is_same(text, start, end, shift)
            copied += most
        if copied >= max(COPIED_SHARE * (end - start), lengths[2]) and not is_exact:
            found[count, 0], found[count, 1], count = start, end + 1, count + 1
        start = end + 1
    return start, found[:count]


@inlined
def _hash_runs(text: Bytes, first: int, last: int, length: int, hashes: Numbers) -> int:
    """Of every run of that length. Returns how many they are."""
    hashed, power = 0, 1
    for at in range(first, min(first + length - 1, last)):
        hashed, power = hashed * _BASE + text[at], power * _BASE
    for at in range(last - first - length + 1):
        hashed = hashed * _BASE + text[first + at + length - 1]
        hashes[at] = hashed * _BASE
        hashed -= power * text[first + at]
    return max(last - first - length + 1, 0)


@inlined
def _swap(slots: Numbers, key: int, place: int) -> int:
    """Notes the run's place. Returns how far back it came last, or 0."""
    mixed = (key >> 8) * _BASE
    slot, mark = (mixed >> 33 & 0x7FFFFFFF) * (len(slots) - _KEYS) >> 31, mixed >> 13 << _PLACE_BITS
    for at in range(slot, slot + _KEYS):
        if not slots[at] or slots[at] >> _PLACE_BITS == mark >> _PLACE_BITS:
            before, slots[at] = slots[at], mark | place
            return place - int(before - mark) if before else 0
    slots[slot] = mark | place
    return 0


@inlined
def _shared(
    text: Bytes,
    low: int,
    high: int,
    first: int,
    last: int,
    run: int,
    hashes: Numbers,
    seen: Numbers,
) -> int:
    """How many bytes from `first` to `last` are in runs that come between `low` and `high` too."""
    for at in range(_hash_runs(text, low, high, run, hashes)):
        seen[hashes[at] >> 52] = hashes[at] + first
    shared = until = 0
    for at in range(_hash_runs(text, first, last, run, hashes)):
        until = at + run if seen[hashes[at] >> 52] == hashes[at] + first else until
        shared += at < until
    return shared + max(until - (last - first - run + 1), 0)


@inlined
def _is_same(text: Bytes, start: int, end: int, shift: int) -> bool:
    """Whether it is a whole line's exact copy, for which `repeats` has its own rules."""
    if start < shift or text[end] != _NEWLINE or text[start - 1] != _NEWLINE:
        return False
    at = start - (start > shift)
    while at <= end and text[at] == text[at - shift]:
        at += 1
    return at > end

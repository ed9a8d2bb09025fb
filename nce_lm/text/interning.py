"""Numbers the words of clean text in compiled code, as `Whitespace` and a dictionary would."""

import threading

import numpy as np
from numpy.typing import NDArray

from nce_lm.workers import compiled

_SLOTS = 1 << 20
_ROOM = 1 << 23  # bytes of spellings
_SPACE, _NEWLINE = b" \n"
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64


class Interner(threading.local):
    """Each thread has a table of its own. Between two calls of `make_room` it takes 2 MB."""

    def __init__(self) -> None:
        self._slots = np.zeros(_SLOTS, np.int32)  # a number plus one
        self._starts = np.zeros(_SLOTS, np.int32)
        self._spellings = np.empty(_ROOM, np.uint8)  # each with a space after it
        self.count = 0

    def make_room(self, most_words: int) -> None:
        if self.count >= most_words or self._starts[self.count] > _ROOM // 2:
            self._slots[:] = self.count = 0

    def numbers(self, text: bytes) -> NDArray[np.int32]:
        codes = np.frombuffer(text, np.uint8)
        numbers = np.empty(len(codes), np.int32)
        table = self._slots, self._starts, self._spellings
        tokens, self.count = _intern(codes, *table, self.count, numbers)
        return numbers[:tokens]

    def words_from(self, number: int) -> list[str]:
        spellings = self._spellings[self._starts[number] : self._starts[self.count]]
        return spellings.tobytes().decode().split(" ")[:-1]


@compiled
def _intern(
    text: NDArray[np.uint8],
    slots: NDArray[np.int32],
    starts: NDArray[np.int32],
    spellings: NDArray[np.uint8],
    count: int,
    numbers: NDArray[np.int32],
) -> tuple[int, int]:
    end = tokens = 0
    while end < len(text):
        start, hashed, end = end, np.int64(text[end]), end + 1
        if text[start] == _SPACE:
            continue
        if text[start] != _NEWLINE:
            while end < len(text) and text[end] != _SPACE and text[end] != _NEWLINE:
                hashed, end = hashed * 257 + text[end], end + 1
        slot, size = hashed * _MULTIPLIER >> 40 & _SLOTS - 1, end - start
        while slots[slot]:
            first, same = starts[slots[slot] - 1], 0
            while same < size and spellings[first + same] == text[start + same]:
                same += 1
            if same == size and spellings[first + size] == _SPACE:
                break
            slot = slot + 1 & _SLOTS - 1
        if not slots[slot]:
            first = starts[count]
            for at in range(size):
                spellings[first + at] = text[start + at]
            spellings[first + size], count = _SPACE, count + 1
            slots[slot], starts[count] = count, first + size + 1
        numbers[tokens], tokens = slots[slot] - 1, tokens + 1
    return tokens, count

"""Finds text that only repeats itself, which any model finds all too likely.

It goes by the bytes, so that it is the same for every tokenizer and in every context.
"""

import numpy as np
from numpy.typing import NDArray

from nce_lm.ngrams.packing import eight_bytes
from nce_lm.workers import compiled

FEWEST_BYTES = 20
_SLOTS = 1 << 16
_MULTIPLIER = 0x9E3779B97F4A7C15 - 2**64


def repeat_themselves(text: bytes, sizes: NDArray[np.intp]) -> NDArray[np.bool_]:
    """For each record: whether over two thirds of its runs of 32 bytes have come before in it. The
    runs are shorter in a short record. A refrain or a table's frame stays far below that.
    """
    verdicts: NDArray[np.bool_] = _repeating(np.frombuffer(text, np.uint8), sizes)
    return verdicts


@compiled
def _repeating(text: NDArray[np.uint8], sizes: NDArray[np.intp]) -> NDArray[np.bool_]:
    verdicts, seen = np.zeros(len(sizes), np.bool_), np.zeros(_SLOTS, np.int64)
    start = np.int64(text.ctypes.data)
    for record, size in enumerate(sizes):
        if size > FEWEST_BYTES:
            length = min(max(size // 64, 1), 4) * 8
            runs = size - length  # the line's end is in none
            new = at = 0
            while at < runs and 3 * new < runs:
                key = start
                for part in range(start + at, start + at + length, 8):
                    key = ((key ^ key >> 32) + eight_bytes(part)) * _MULTIPLIER
                new += seen[key >> 48 & _SLOTS - 1] != key
                seen[key >> 48 & _SLOTS - 1], at = key, at + 1
            verdicts[record] = 3 * new < runs
        start += size
    return verdicts

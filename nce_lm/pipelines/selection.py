"""Finds the lowest of more values than memory holds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

BLOCK_VALUES = 1 << 20

_SIGN = 1 << 63


@dataclass
class Lowest:
    """Picks a given number of values as they come again in order. Of equal ones, the first."""

    highest: float  # that is picked
    ties: int  # how many of the values equal to it are still to be picked
    cutoff: float  # a short number from `highest` up to, but not at, the next value

    def pick(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        picked = values < self.highest
        tied = np.flatnonzero(values == self.highest)[: self.ties]
        picked[tied] = True
        self.ties -= len(tied)
        return picked


def lowest(file: BinaryIO, count: int) -> Lowest:
    """Of the float64 values in the file, which has at least that many that are not NaN.

    A float's bits, with the sign flipped, sort as it does. So the value of that rank is found
    sixteen bits at a time, each from one histogram.
    """
    if not count:
        return Lowest(-math.inf, 0, -math.inf)
    key = 0
    for shift in (48, 32, 16, 0):
        histogram = np.zeros(1 << 16, np.int64)
        for values in _blocks(file):
            bits = (values + 0.0).view(np.uint64)  # -0.0 becomes 0.0
            keys = np.where(bits >= _SIGN, ~bits, bits | _SIGN) >> shift
            digits = keys[keys >> 16 == key] & 0xFFFF
            histogram += np.bincount(digits.astype(np.intp), minlength=1 << 16)
        digit = int(histogram.cumsum().searchsorted(count))
        key, count = key << 16 | digit, count - int(histogram[:digit].sum())
    highest = float(np.uint64(key - _SIGN if key >= _SIGN else 2**64 - 1 - key).view(np.float64))
    following = min(values[values > highest].min(initial=math.inf) for values in _blocks(file))
    return Lowest(highest, count, _between(highest, float(following)))


def _blocks(file: BinaryIO) -> Iterator[NDArray[np.float64]]:
    file.seek(0)
    while data := file.read(8 * BLOCK_VALUES):
        values = np.frombuffer(data)
        yield values[~np.isnan(values)]


def _between(low: float, high: float) -> float:
    """Well clear of both, so that scoring the same text again cannot round a value across it."""
    gap = min(high - low, 0.01 * abs(low) + 1e-3)
    candidates = (float(f"{low + gap / 2:.{digits}g}") for digits in range(1, 18))
    return next((x for x in candidates if low + gap / 4 < x < low + 3 * gap / 4), low)

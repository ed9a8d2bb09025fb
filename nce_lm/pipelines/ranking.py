"""Ranks the values of any number of records, which lie in files, in a fixed amount of memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Integers
from nce_lm.base.workers import cached_property
from nce_lm.lm.scoring.filter_measures import within

BLANK = float(np.finfo(float).max)  # stands for a blank record's value, so that it comes last

_BLOCK_VALUES = 1 << 18
_DIGITS = 1 << 16


class Cut(NamedTuple):
    """Takes the values under `highest`, and those equal to it up to the place `last`."""

    highest: float
    last: int
    cutoff: float  # a short number from `highest` up to, but not at, the next value

    def takes(self, values: Doubles, start: int) -> Booleans:
        """`start` is the place of the first."""
        is_early = np.arange(start, start + len(values)) <= self.last
        return np.where(is_early, values <= self.highest, values < self.highest)

    def within(self, start: int, count: int) -> "Cut":
        """For a file whose values have those places."""
        return self._replace(last=min(max(self.last - start, -1), count - 1))


@dataclass(frozen=True)
class Ranking:
    """Of the float64 values from `low` to `high`. Of equal ones, the first is the better."""

    files: Sequence[Path]
    low: float = -math.inf
    high: float = math.inf
    blank: float = BLANK  # the value that the bounds judge a blank record by

    @cached_property
    def count(self) -> int:
        return sum(int(np.count_nonzero(~np.isnan(block))) for block in self.blocks())

    def blocks(self) -> Iterator[Doubles]:
        """With NaN for the others."""
        for path in self.files:
            with path.open("rb") as file:
                while len(block := np.frombuffer(file.read(8 * _BLOCK_VALUES))):
                    yield self.bounded(block)

    def bounded(self, values: Doubles) -> Doubles:
        judged = np.where(values == BLANK, self.blank, values)
        return np.where(within(judged, self.low, self.high), values + 0.0, np.nan)  # no -0

    def cut(self, count: int) -> Cut:
        """That takes so many of the lowest."""
        if not count:
            return Cut(-math.inf, -1, -math.inf)
        (highest, ties), following, start, last = self.at(count - 1), math.inf, 0, -1
        largest = -math.inf
        for block in self.blocks():
            tied = np.flatnonzero(block == highest)
            last = start + int(tied[ties]) if 0 <= ties < len(tied) else last
            ties, start = ties - len(tied), start + len(block)
            following = float(block[block > highest].min(initial=following))
            largest = float(block[block < BLANK].max(initial=largest))
        return Cut(highest, last, _between(largest if highest == BLANK else highest, following))

    def at(self, rank: int) -> tuple[float, int]:
        """The value of that rank, from 0, and how many equal ones are before it. Each pass over the
        files settles 16 of its bits.
        """
        found = 0
        for shift in (48, 32, 16, 0):
            counts = np.zeros(_DIGITS, np.int64)
            for block in self.blocks():
                keys = _in_order(block[~np.isnan(block)].view(np.int64)).view(np.uint64)
                keys ^= np.uint64(1 << 63)
                keys >>= np.uint64(shift)
                digits = keys[keys // _DIGITS == found] % _DIGITS
                counts += np.bincount(digits.astype(np.intp), minlength=_DIGITS)
            digit = int(counts.cumsum().searchsorted(rank, "right"))
            found, rank = found * _DIGITS + digit, rank - int(counts[:digit].sum())
        return float(_in_order(np.array([found - (1 << 63)])).view(np.float64)[0]), rank


def _in_order(bits: Integers) -> Integers:
    """From floats' bits to integers that sort as the floats do, and back."""
    return bits ^ (bits >> 63 & (1 << 63) - 1)


def _between(low: float, high: float) -> float:
    """Well clear of both, so that scoring the same text again cannot round a value across it."""
    gap = min(high - low, 0.01 * abs(low) + 1e-3)
    candidates = (float(f"{low + gap / 2:.{digits}g}") for digits in range(1, 18))
    return next((x for x in candidates if low + gap / 4 < x < low + 3 * gap / 4), low)

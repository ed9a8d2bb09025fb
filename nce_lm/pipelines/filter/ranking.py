"""Ranks the values of any number of records in a fixed amount of memory.

The values lie in files of float64, one for each shard, with a row for each record and a column for
each model. They are never sorted. To keep the best k records, it is enough to find the k-th lowest
value, which takes a few passes over the files.

A record's *position* is its index in the input, and its *rank* is its index in sorted order. Both
count from 0. Of records with equal values, the one that comes first has the lower rank.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans, Doubles, Integers
from nce_lm.base.properties import cached_property
from nce_lm.base.workers import batched_by_size
from nce_lm.lm.scoring.filter_measures import are_within_bounds

# This is saved in place of a blank record's value, so that it ranks after every finite one.
BLANK = float(np.finfo(float).max)

_VALUE_BYTES = 8
_BLOCK_VALUES = 1 << 18  # About so many values are in memory at a time.
_DIGIT_BITS = 16  # Each pass of the selection settles so many of a value's 64 bits.
_RADIX = 1 << _DIGIT_BITS
_SIGN_BIT = 1 << 63


@dataclass(frozen=True)
class Bounds:
    """The range of values that may be kept, ends included."""

    low: float = -math.inf
    high: float = math.inf
    blank_value: float = BLANK  # A BLANK is within the bounds if this value is.

    def mask(self, values: Doubles) -> Doubles:
        """Return the values, with NaN in place of those that are out of bounds."""
        true_values = np.where(values == BLANK, self.blank_value, values)
        # Adding 0.0 turns -0.0 into 0.0, so that equal values have equal bits.
        return np.where(are_within_bounds(true_values, self.low, self.high), values + 0.0, np.nan)


class Cut(NamedTuple):
    """Divides the records into those that are *taken*, which are the best, and the rest."""

    highest: float  # Every lower value is taken, and no higher one.
    last_tie: int  # A value that equals `highest` is taken up to this position, inclusive.
    cutoff: float  # A short number to show the user: from `highest` to just under the next value.

    def takes(self, values: Doubles, start: int) -> Booleans:
        """Return which of the values are taken, given the position of the first. NaN never is."""
        positions = np.arange(start, start + len(values))
        return np.where(positions <= self.last_tie, values <= self.highest, values < self.highest)

    def for_shard(self, start: int, count: int) -> "Cut":
        """Return the same cut for a shard of `count` records, with positions counted from `start`.

        `last_tie` is clipped to the shard, so that it does not change with the others' sizes.
        """
        return self._replace(last_tie=min(max(self.last_tie - start, -1), count - 1))


TAKE_ALL = Cut(highest=math.inf, last_tie=sys.maxsize, cutoff=math.inf)
_TAKE_NONE = Cut(highest=-math.inf, last_tie=-1, cutoff=-math.inf)


class Column(NamedTuple):
    """Which of the files' columns holds one model's values."""

    number: int = 0
    num_columns: int = 1


@dataclass(frozen=True)
class Ranking:
    """The order of those values in a column of the files that are within the bounds."""

    files: Sequence[Path]
    bounds: Bounds = field(default_factory=Bounds)
    column: Column = field(default_factory=Column)

    @cached_property
    def count(self) -> int:
        """The number of values that are ranked."""
        return sum(int(np.count_nonzero(~np.isnan(block))) for _, block in self.blocks())

    def blocks(self) -> Iterator[tuple[int, Doubles]]:
        """Yield each block of values after the position of its first. An unranked one is NaN."""
        start = 0
        # A pass has a fixed cost for each block, so the values of small files are joined.
        number, num_columns = self.column
        for parts in batched_by_size(read_files(self.files, num_columns), len, _BLOCK_VALUES):
            block = np.concatenate([part[:, number] for part in parts])
            yield start, self.bounds.mask(block)
            start += len(block)

    def value_at(self, rank: int) -> float:
        """Return the value that has that rank."""
        value, _ = self._select(rank)
        return value

    def cut(self, count: int) -> Cut:
        """Return the cut that takes the `count` lowest values."""
        if count == 0:
            return _TAKE_NONE
        highest, ties_to_pass = self._select(count - 1)
        last_tie = -1
        next_value = math.inf
        highest_of_text = -math.inf  # Among the records that are neither blank nor repetitive.
        for start, block in self.blocks():
            ties = np.flatnonzero(block == highest)
            if 0 <= ties_to_pass < len(ties):
                last_tie = start + int(ties[ties_to_pass])
            ties_to_pass -= len(ties)
            next_value = float(block[block > highest].min(initial=next_value))
            highest_of_text = float(block[block < BLANK].max(initial=highest_of_text))
        # BLANK is only a marker, and no number to show.
        highest_shown = highest_of_text if highest == BLANK else highest
        return Cut(highest, last_tie, _short_number_between(highest_shown, next_value))

    def _select(self, rank: int) -> tuple[float, int]:
        """Return the value that has that rank, and how many equal values rank before it.

        This is radix selection. Each value has a 64-bit key that sorts as the value does. A pass
        takes the keys that start with the digits settled so far, and counts their next digits. The
        counts show which digit the wanted key has, and its rank among the keys that have it too.
        """
        prefix = 0
        for shift in reversed(range(0, 64, _DIGIT_BITS)):
            digit_counts = np.zeros(_RADIX, np.int64)
            for _, block in self.blocks():
                keys = _sort_keys(block[~np.isnan(block)])
                keys >>= np.uint64(shift)
                digits = keys[keys // _RADIX == prefix] % _RADIX
                digit_counts += np.bincount(digits.astype(np.intp), minlength=_RADIX)
            digit = int(digit_counts.cumsum().searchsorted(rank, "right"))
            prefix = prefix * _RADIX + digit
            rank -= int(digit_counts[:digit].sum())
        return _value_with_key(prefix), rank


def read_values(file: BinaryIO, num_rows: int, num_columns: int) -> Doubles:
    """Return the next rows of a file of values, or fewer at its end."""
    data = file.read(_VALUE_BYTES * num_rows * num_columns)
    return np.frombuffer(data, np.float64).reshape(-1, num_columns)


def read_files(files: Sequence[Path], num_columns: int) -> Iterator[Doubles]:
    """Yield all the rows of some files of values, a block at a time."""
    for path in files:
        with path.open("rb") as file:
            while len(values := read_values(file, _BLOCK_VALUES, num_columns)):
                yield values


def cuts_by_file(cuts: Sequence[Cut], files: Sequence[Path], num_columns: int) -> list[list[Cut]]:
    """Return the cuts for each file of values, with positions counted from that file's start."""
    file_cuts = []
    start = 0
    for path in files:
        count = path.stat().st_size // (_VALUE_BYTES * num_columns)
        file_cuts.append([cut.for_shard(start, count) for cut in cuts])
        start += count
    return file_cuts


def _sort_keys(values: Doubles) -> NDArray[np.uint64]:
    """Return unsigned integers that sort in the same order as the values."""
    keys = _reverse_negatives(values.view(np.int64)).view(np.uint64)
    keys ^= np.uint64(_SIGN_BIT)  # This moves the negative numbers below the positive ones.
    return keys


def _value_with_key(key: int) -> float:
    """The inverse of `_sort_keys`, for one key."""
    bits = _reverse_negatives(np.array([key - _SIGN_BIT], np.int64))
    return float(bits.view(np.float64)[0])


def _reverse_negatives(bits: Integers) -> Integers:
    """Flip all but the sign bit of each negative number. Doing that twice undoes it.

    Read as signed integers, the bits of positive floats sort as the floats do, but those of
    negative floats sort backwards.
    """
    ones_if_negative = bits >> 63
    return bits ^ (ones_if_negative & (_SIGN_BIT - 1))


def _short_number_between(low: float, high: float) -> float:
    """Return a number with few digits that is a little above `low` and under `high`, or else `low`.

    It is well clear of both, so that scoring the same text again cannot round a value across it.
    """
    gap = min(high - low, 0.01 * abs(low) + 1e-3)
    for num_digits in range(1, 18):  # A float64 has at most 17 significant digits.
        number = float(f"{low + gap / 2:.{num_digits}g}")
        if low + gap / 4 < number < low + 3 * gap / 4:
            return number
    return low

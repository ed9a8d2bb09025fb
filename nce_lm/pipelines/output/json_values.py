"""Rounds whole columns of values, and writes them as `json.dumps` would write each."""

import json

import msgspec
import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Doubles

# Python writes the numbers between these with no exponent.
_MIN_PLAIN_NUMBER = 1e-4
_MAX_PLAIN_NUMBER = 1e16


def round_to_digits(values: Doubles, significant_digits: int) -> Doubles:
    lines = core.format_numbers(values, "g", significant_digits).tobytes().split()
    return np.fromiter(map(float, lines), np.float64, len(lines))


def values_as_json(column: Array) -> list[bytes]:
    """Return each value as `json.dumps` writes it."""
    values = column.tolist()
    if column.dtype.kind == "U" or not values:
        written = {value: json.dumps(value).encode() for value in set(values)}
        return [written[value] for value in values]
    # msgspec is far quicker, and differs only for what has an exponent or is not finite.
    texts = msgspec.json.encode(values)[1:-1].split(b",")
    sizes = np.abs(column)
    is_ordinary = (sizes == 0) | ((sizes >= _MIN_PLAIN_NUMBER) & (sizes < _MAX_PLAIN_NUMBER))
    for index in np.flatnonzero(~is_ordinary).tolist():
        texts[index] = json.dumps(values[index]).encode()
    return texts

"""Type names for NumPy arrays, by their element type, and arrays that are aligned in memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ids = NDArray[np.int32]  # token ids
Integers = NDArray[np.int64]
Indices = NDArray[np.intp]  # positions in another array
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Booleans = NDArray[np.bool_]

_CACHE_LINE_BYTES = 64
_FLOAT_BYTES = 4


def aligned_zeros(rows: int, columns: int) -> Floats:
    """Return a matrix of zeros that starts on a cache line, for the C++ core's SIMD loads."""
    size = rows * columns
    padded = np.zeros(size + _CACHE_LINE_BYTES // _FLOAT_BYTES, np.float32)
    bytes_to_next_line = -padded.ctypes.data % _CACHE_LINE_BYTES
    start = bytes_to_next_line // _FLOAT_BYTES
    return padded[start : start + size].reshape(rows, columns)

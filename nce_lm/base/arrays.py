"""The kinds of array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ids = NDArray[np.int32]  # of tokens
Integers = NDArray[np.int64]
Indices = NDArray[np.intp]  # in another array
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Booleans = NDArray[np.bool_]


def aligned_zeros(rows: int, columns: int) -> Floats:
    """They start on a cache line, as the core likes them."""
    memory = np.zeros(rows * columns + 16, np.float32)
    return memory[-memory.ctypes.data // 4 % 16 :][: rows * columns].reshape(rows, columns)

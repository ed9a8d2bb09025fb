"""The kinds of array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ids = NDArray[np.int32]  # of tokens
Numbers = NDArray[np.int64]
Places = NDArray[np.intp]  # in another array
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Flags = NDArray[np.bool_]

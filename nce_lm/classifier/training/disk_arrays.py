"""Arrays that lie in temporary files, so that memory need not hold them."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from nce_lm.base.arrays import Array
from nce_lm.text.cache import open_cache_folder


class DiskArray:
    """A flat array that grows at its end, and is then mapped into memory."""

    def __init__(self, file: BinaryIO, dtype: DTypeLike) -> None:
        self._file = file
        self._dtype = np.dtype(dtype)

    def __len__(self) -> int:
        return self._file.tell() // self._dtype.itemsize

    def extend(self, values: Any) -> None:
        """Append the values of an array or a list."""
        self._file.write(np.asarray(values, self._dtype).data)

    def mapped(self) -> Array:
        """Return the array, which is writable. It stays valid after the file has been closed."""
        if len(self) == 0:  # An empty file cannot be mapped.
            return np.zeros(0, self._dtype)
        self._file.flush()
        return np.asarray(np.memmap(self._file, self._dtype, "r+"))


NewArray = Callable[[DTypeLike], DiskArray]


@contextmanager
def disk_arrays() -> Iterator[NewArray]:
    """Yield a function that makes an empty array in the cache folder. Close the files on exit."""
    with open_cache_folder() as folder, ExitStack() as open_files:

        def new_array(dtype: DTypeLike) -> DiskArray:
            return DiskArray(open_files.enter_context(tempfile.TemporaryFile(dir=folder)), dtype)

        yield new_array

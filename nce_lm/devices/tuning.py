"""Tunes the memory allocator and the tokenizers library for a command."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# The tokenizers library reads the size of its thread pool from this variable.
_TOKENIZER_THREADS = "RAYON_NUM_THREADS"

# These are parameters of glibc's mallopt, as <malloc.h> numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_KEPT_FREE_BYTES = 256 << 20  # The heap does not shrink until this much of its top is free.
_MIN_MAPPED_BYTES = 32 << 20  # Smaller blocks come from the heap. glibc documents this as the most.


@contextmanager
def tuned_for(threads: int) -> Iterator[None]:
    """Within the block, give the tokenizers library that many threads, unless the user has chosen.

    This also tunes the allocator, which stays tuned after the block.
    """
    _keep_freed_memory()
    if _TOKENIZER_THREADS in os.environ:
        yield
        return
    os.environ[_TOKENIZER_THREADS] = str(threads)
    try:
        yield
    finally:
        os.environ.pop(_TOKENIZER_THREADS, None)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each step's buffers to the system, to be faulted in again."""
    if sys.platform != "linux":
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _MIN_MAPPED_BYTES)

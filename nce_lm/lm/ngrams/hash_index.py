"""A second copy of a trie's n-grams, laid out so that a look-up reads one cache line.

It takes 8 bytes for each n-gram, against the trie's 4, and gives exactly the same counts. So it
only saves time, and a model that lacks it scores the same. `core/ngrams/hash_index.h` describes
the layout.
"""

from collections.abc import Callable

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, aligned_zeros
from nce_lm.base.errors import NceLmError, log

# With fewer n-grams the trie fits in the processor's cache, and the index would be mostly padding.
MIN_INDEXED_NGRAMS = 20_000

_FLOAT_BYTES = 4


def count_index_bytes(level_sizes: list[int]) -> int:
    """Return roughly the size of the index of a trie that has so many n-grams in each level."""
    return sum(map(core.HashIndexBuilder.count_bucket_bytes, level_sizes[1:]))


def build_index(trie: core.Trie, level_sizes: list[int]) -> dict[str, Array]:
    """Return the arrays of a valid trie's index, or none in the rare case that it can have none."""
    sizes = map(core.HashIndexBuilder.count_bucket_bytes, level_sizes[1:])
    buckets = tuple(aligned_zeros(1, size // _FLOAT_BYTES)[0].view(np.uint8) for size in sizes)
    builder = core.HashIndexBuilder(trie, buckets)
    if not builder.build():
        return {}
    arrays: dict[str, Array] = {}
    for level, array in enumerate(buckets, start=1):
        arrays[f"{level}.buckets"] = array
    for level in range(len(level_sizes)):
        arrays[f"{level}.summaries"] = builder.summaries(level)
    return arrays


def open_index(arrays: dict[str, Array], trie: core.Trie, order: int) -> core.HashIndex:
    """Return the core's view of the arrays. Raise ValueError or LookupError if they do not fit."""
    buckets = tuple(arrays[f"{level}.buckets"] for level in range(1, order))
    summaries = tuple(arrays[f"{level}.summaries"] for level in range(order))
    return core.HashIndex(trie, buckets, summaries)


class LazyIndex:
    """A stored index, which is loaded only once enough tokens are scored to repay the time.

    Threads may share it. Any that ask while it is being loaded use the trie meanwhile.
    """

    def __init__(
        self, load: Callable[[], core.HashIndex] | None = None, after_tokens: float = 0
    ) -> None:
        """Without `load`, there is never an index."""
        self._load = load
        self._tokens_to_wait = after_tokens
        self._index: core.HashIndex | None = None

    def for_scoring(self, num_tokens: float) -> core.HashIndex | None:
        """Count so many more tokens as scored, and return the index if they are to use it."""
        load = self._load
        if load:
            self._tokens_to_wait -= num_tokens
            if self._tokens_to_wait <= 0:
                self._load = None
                try:
                    self._index = load()
                except NceLmError as error:  # The run may have been deleted or replaced since.
                    log.debug(f"Scoring without the index of the n-grams: {error}")
        return self._index

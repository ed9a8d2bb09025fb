"""Counts the texts that have each feature, in threads. Their number does not change the counts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Integers
from nce_lm.base.progress import ProgressCallback, ignore_progress
from nce_lm.base.workers import map_in_threads

# A thread counts this much text at a time. For less, the counts of the common buckets would be
# added to the totals too often.
_PART_BYTES = 1 << 19


class BucketCounts(NamedTuple):
    """How many texts have each of the NUM_BUCKETS buckets."""

    ordinary: Array
    in_secrets: Array  # A text counts here instead if only its possible secrets have the bucket.


def count_buckets(
    dictionary: core.Dictionary,
    texts: core.Texts,
    indices: Integers,
    sizes: Integers,
    threads: int,
    update: ProgressCallback = ignore_progress,
) -> BucketCounts:
    """Count the texts at `indices`, each of which has about as many bytes as `sizes` says.

    `update` is called with the fraction that is done.
    """
    ordinary = np.zeros(core.NUM_BUCKETS, np.uint32)
    in_secrets = np.zeros(core.NUM_BUCKETS, np.uint32)

    def count_part(part: slice) -> int:
        dictionary.count_buckets(texts, indices[part], ordinary, in_secrets)
        return int(part.stop)

    for num_done in map_in_threads(count_part, _cut_into_parts(sizes), threads):
        update(num_done / len(indices))
    return BucketCounts(ordinary, in_secrets)


def _cut_into_parts(sizes: Integers) -> Iterator[slice]:
    """Yield consecutive slices. The sizes in all but the last add up to at least _PART_BYTES."""
    ends = np.cumsum(sizes)
    start = 0
    while start < len(sizes):
        last = int(ends.searchsorted(ends[start] - sizes[start] + _PART_BYTES))
        stop = min(last + 1, len(sizes))
        yield slice(start, stop)
        start = stop

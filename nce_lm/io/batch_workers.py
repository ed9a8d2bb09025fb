"""Hands batches of records to worker processes, for work that holds Python's interpreter lock."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from nce_lm.base.errors import NceLmError
from nce_lm.base.workers import batched_by_size, map_in_processes
from nce_lm.io.batches import Batch
from nce_lm.io.files import Source
from nce_lm.io.records import BATCH_BYTES

Result = TypeVar("Result")

# So many groups, which is about 4 MB, are done before any process starts, since less would not
# repay the start.
_GROUPS_BEFORE_WORKERS = 8
# One process reads the input, and cannot keep more workers than this busy.
_MAX_WORKERS = 16


def map_batches_in_processes(
    work: Callable[[list[Batch]], Result], batches: Iterable[Batch], workers: int
) -> Iterator[Result]:
    """Yield `work(group)` for groups of consecutive batches, in order.

    Neither the groups nor the error that is raised depend on the number of workers: it is always
    the error that comes first in the input. Of a batch's source, `work` gets only the name.
    """
    reading_error = None

    def read_until_error() -> Iterator[Batch]:
        nonlocal reading_error
        try:
            for batch in batches:
                yield replace(batch, source=Source(batch.source.name))  # A file cannot be pickled.
        except NceLmError as error:
            reading_error = error

    groups = batched_by_size(read_until_error(), lambda batch: batch.num_bytes, BATCH_BYTES // 2)
    yield from map(work, islice(groups, _GROUPS_BEFORE_WORKERS))
    yield from map_in_processes(work, groups, min(workers, _MAX_WORKERS))
    if reading_error:
        raise reading_error

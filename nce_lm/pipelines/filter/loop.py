"""The filter's main loop, which keeps or drops each record."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import log
from nce_lm.io.batches import Batch
from nce_lm.pipelines.filter.criteria import Criteria
from nce_lm.pipelines.filter.ranking import TAKE_ALL, Bounds, Cut, Ranking, cuts_by_file
from nce_lm.pipelines.filter.summary import summary_lines
from nce_lm.pipelines.filter.values import (
    value_of_blank,
    values_for_ranking,
    with_new_values,
    with_saved_values,
)
from nce_lm.pipelines.output.destinations import Destination
from nce_lm.pipelines.output.writers import RecordWriter, Write
from nce_lm.pipelines.pipeline import BasePipeline


class _Result(NamedTuple):
    counts_by_shard: list[list[int]]  # [shards, outputs]: how many records each output got.
    cuts: list[Cut]  # Where each bucket ends.


def filter_records(criteria: Criteria, destination: Destination) -> None:
    """Write each record to one of the destination's outputs, and log how many were kept.

    The destination has an output for each bucket, and then one for the records that are dropped.
    Without `--buckets`, there is one bucket.
    """
    if criteria.needs_ranking:
        counts_by_shard, cuts = _filter_by_rank(criteria, destination)
    else:
        counts_by_shard, cuts = _filter_by_bounds(criteria, destination)
    *bucket_sizes, num_dropped = np.sum(counts_by_shard, axis=0).tolist()
    num_records = sum(bucket_sizes) + num_dropped
    for line in summary_lines(criteria, cuts, bucket_sizes, num_records, "Kept"):
        log.info(line)


def _keep_or_drop(
    batches: Iterable[tuple[Batch, Doubles]],
    bounds: Bounds,
    cuts: Sequence[Cut],
    writes: Sequence[Write | None],
) -> list[int]:
    """Filter one shard, given its batches with their values. Return each output's count.

    There is a cut for each bucket, from the best. Each cut takes all that the one before it takes.
    """
    with ExitStack() as stack:
        writers = [stack.enter_context(closing(RecordWriter(write))) for write in writes]
        *buckets, dropped = writers
        position = 0
        for batch, unbounded_values in batches:
            values = bounds.mask(unbounded_values)

            # Keep a record that is within the bounds, in the first bucket whose cut takes it.
            is_kept = np.zeros(len(values), bool)
            for bucket, cut in zip(buckets, cuts, strict=True):
                is_taken = cut.takes(values, position)
                bucket.add(batch, is_taken & ~is_kept)
                is_kept |= is_taken

            # Drop every other record.
            dropped.add(batch, ~is_kept)
            position += len(values)
    return [writer.count for writer in writers]


def _filter_by_bounds(criteria: Criteria, destination: Destination) -> _Result:
    """Filter in one pass, as the records are scored."""
    bounds = Bounds(criteria.low, criteria.high, value_of_blank(destination.pipeline, criteria.by))

    def write_shard(
        pipeline: BasePipeline, _index: int, writes: Sequence[Write | None]
    ) -> list[int]:
        return _keep_or_drop(with_new_values(pipeline, criteria.by), bounds, [TAKE_ALL], writes)

    # Nothing was ranked. Receipts store the `repr` of `cuts`, so the default, (), would not match
    # the "[]" in those that are already written.
    return _Result(destination.write(write_shard, cuts=[]), [TAKE_ALL])


def _filter_by_rank(criteria: Criteria, destination: Destination) -> _Result:
    """Filter in two passes: save every value and find the cuts, and then write the records."""
    files = destination.save_values(partial(values_for_ranking, by=criteria.by))
    bounds = Bounds(criteria.low, criteria.high, value_of_blank(destination.pipeline, criteria.by))
    cuts = criteria.find_cuts(Ranking(files, bounds))
    shard_cuts = cuts_by_file(cuts, files)

    def write_shard(
        pipeline: BasePipeline, index: int, writes: Sequence[Write | None]
    ) -> list[int]:
        batches = with_saved_values(pipeline, files[index])
        return _keep_or_drop(batches, bounds, shard_cuts[index], writes)

    cuts_for_receipts = []
    for cuts_of_shard in shard_cuts:
        cuts_for_receipts.append([(cut.highest, cut.last_tie) for cut in cuts_of_shard])
    return _Result(destination.write(write_shard, cuts_for_receipts), cuts)

"""The filter's main loop, which keeps or drops each record."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import log
from nce_lm.io.batches import Batch
from nce_lm.pipelines.chain import ModelChain
from nce_lm.pipelines.filter.criteria import Criteria
from nce_lm.pipelines.filter.ranking import TAKE_ALL, Bounds, Column, Cut, Ranking, cuts_by_file
from nce_lm.pipelines.filter.reasons import Reasons
from nce_lm.pipelines.filter.rules import Rules, Tally
from nce_lm.pipelines.filter.summary import summary_lines
from nce_lm.pipelines.filter.values import (
    find_bounds,
    values_for_ranking,
    with_new_values,
    with_saved_values,
)
from nce_lm.pipelines.output.destinations import Destination
from nce_lm.pipelines.output.writers import RecordWriter, Write


class _Result(NamedTuple):
    counts_by_shard: list[list[int]]  # Each shard's `Tally`, as a list.
    cuts: list[Cut]  # Where each bucket ends.


def filter_records(
    criteria: Sequence[Criteria], destination: Destination, reasons: Reasons | None
) -> None:
    """Write each record to one of the destination's outputs, and log how many were kept.

    The destination's pipeline is a chain, with a model for each of the criteria. It has an output
    for each bucket, and then one for the records that are dropped. Without `--buckets`, there is
    one bucket.
    """
    assert isinstance(destination.pipeline, ModelChain)
    bounds = find_bounds(destination.pipeline, criteria)
    if criteria[-1].needs_ranking:
        counts_by_shard, cuts = _filter_by_rank(criteria, destination, bounds, reasons)
    else:
        counts_by_shard, cuts = _filter_by_bounds(criteria, destination, bounds, reasons)
    tally = Tally.from_list(np.sum(counts_by_shard, axis=0).tolist(), num_buckets=len(cuts))
    for line in summary_lines(criteria, cuts, tally, destination.pipeline.unit, is_preview=False):
        log.info(line)


def _keep_or_drop(
    batches: Iterable[tuple[Batch, Doubles]],
    rules: Rules,
    reasons: Reasons | None,
    writes: Sequence[Write | None],
) -> list[int]:
    """Filter one shard, given its batches with their values. Return its tally, as a list."""
    tally = rules.empty_tally()
    with ExitStack() as stack:
        writers = [stack.enter_context(closing(RecordWriter(write))) for write in writes]
        *buckets, rejected = writers
        for batch, values in batches:
            fates = rules.decide(values, position=tally.num_records)
            tally.add(fates)
            for number, bucket in enumerate(buckets):
                bucket.add(batch, fates.buckets == number)
            if reasons:
                rejected.add(*reasons.mark(batch, fates.failed))
            else:
                rejected.add(batch, fates.is_dropped)
    return tally.as_list()


def _filter_by_bounds(
    criteria: Sequence[Criteria],
    destination: Destination,
    bounds: list[Bounds],
    reasons: Reasons | None,
) -> _Result:
    """Filter in one pass, as the records are scored."""
    rules = Rules(bounds, [TAKE_ALL])

    def write_shard(chain: ModelChain, _index: int, writes: Sequence[Write | None]) -> list[int]:
        return _keep_or_drop(with_new_values(chain, criteria), rules, reasons, writes)

    # Nothing was ranked. Receipts store the `repr` of `cuts`, so the default, (), would not match
    # the "[]" in those that are already written.
    return _Result(destination.write(write_shard, cuts=[]), [TAKE_ALL])


def _filter_by_rank(
    criteria: Sequence[Criteria],
    destination: Destination,
    bounds: list[Bounds],
    reasons: Reasons | None,
) -> _Result:
    """Filter in two passes: save every value and find the cuts, and then write the records."""
    num_models = len(criteria)
    files = destination.save_values(partial(values_for_ranking, criteria=criteria))
    last_column = Column(num_models - 1, num_models)
    cuts = criteria[-1].find_cuts(Ranking(files, bounds[-1], last_column))
    shard_cuts = cuts_by_file(cuts, files, num_models)

    def write_shard(chain: ModelChain, index: int, writes: Sequence[Write | None]) -> list[int]:
        batches = with_saved_values(chain, files[index])
        return _keep_or_drop(batches, Rules(bounds, shard_cuts[index]), reasons, writes)

    cuts_for_receipts = []
    for cuts_of_shard in shard_cuts:
        cuts_for_receipts.append([(cut.highest, cut.last_tie) for cut in cuts_of_shard])
    return _Result(destination.write(write_shard, cuts_for_receipts), cuts)

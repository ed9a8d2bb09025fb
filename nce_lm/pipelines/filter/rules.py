"""Decides from its values where each record goes, and counts those decisions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Integers
from nce_lm.pipelines.filter.ranking import Bounds, Cut

KEPT = -1  # In place of the model that dropped a record.
DROPPED = -1  # In place of a record's bucket.


class Fates(NamedTuple):
    """Where some records go. Each array has an entry for each record."""

    buckets: Integers  # The index of its bucket, or DROPPED.
    failed: Integers  # The index of the first model whose criteria it failed, or KEPT.

    @property
    def is_dropped(self) -> Booleans:
        is_dropped: Booleans = self.buckets == DROPPED
        return is_dropped


@dataclass
class Tally:
    """How many records each bucket has got, and how many each model has dropped."""

    bucket_sizes: Integers
    dropped: Integers

    @classmethod
    def from_list(cls, counts: list[int], num_buckets: int) -> Self:
        """Do the opposite of `as_list`."""
        return cls(np.array(counts[:num_buckets]), np.array(counts[num_buckets:]))

    def as_list(self) -> list[int]:
        """Return all the counts, as a shard's receipt stores them."""
        return [*self.bucket_sizes.tolist(), *self.dropped.tolist()]

    @property
    def num_records(self) -> int:
        return sum(self.as_list())

    def add(self, fates: Fates) -> None:
        is_dropped = fates.is_dropped
        num_buckets = len(self.bucket_sizes)
        self.bucket_sizes += np.bincount(fates.buckets[~is_dropped], minlength=num_buckets)
        self.dropped += np.bincount(fates.failed[is_dropped], minlength=len(self.dropped))


class Rules(NamedTuple):
    """A record is kept if it is within all the bounds, in the first bucket whose cut takes it."""

    bounds: Sequence[Bounds]  # For each model.
    cuts: Sequence[Cut]  # For each bucket, from the best. They go by the last model's values.

    def empty_tally(self) -> Tally:
        return Tally(np.zeros(len(self.cuts), np.int64), np.zeros(len(self.bounds), np.int64))

    def decide(self, values: Doubles, position: int) -> Fates:
        """Judge values of the shape [records, models], given the position of the first record."""
        last_model = len(self.bounds) - 1
        last_values = self.bounds[last_model].mask(values[:, last_model])
        buckets = np.full(len(values), DROPPED)
        for index in reversed(range(len(self.cuts))):
            buckets[self.cuts[index].takes(last_values, position)] = index

        # A record that one model drops has no values from the later ones, so it fails those too.
        failed = np.where(buckets == DROPPED, last_model, KEPT)
        for model in reversed(range(last_model)):
            failed[np.isnan(self.bounds[model].mask(values[:, model]))] = model
        return Fates(buckets, failed)

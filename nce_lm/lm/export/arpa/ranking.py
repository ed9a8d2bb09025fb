"""Cuts a back-off model down to its most useful n-grams, by Stolcke's criterion."""

from dataclasses import dataclass

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.properties import cached_property
from nce_lm.lm.ngrams.backoff import BackoffModel
from nce_lm.lm.ngrams.indexing import where_true


@dataclass(frozen=True)
class RankedModel:
    """A back-off model that can be cut at several sizes, and is ranked only once for all of them.

    Single words are always kept, so every number of n-grams here is of two words or more.
    """

    model: BackoffModel
    unigram: Doubles  # Each word's frequency.
    # The most n-grams that a file should have. The model has more if the network has added bigrams.
    max_ngrams: int

    @cached_property
    def largest(self) -> BackoffModel:
        """The model with at most `max_ngrams` n-grams."""
        return self._cut(self.max_ngrams)

    def keep_best(self, num_ngrams: float) -> BackoffModel:
        """Return the model with at most that many n-grams, and at most `max_ngrams`."""
        if num_ngrams >= self.max_ngrams:
            return self.largest
        return self._cut(max(int(num_ngrams), 0))

    def _cut(self, num_ngrams: int) -> BackoffModel:
        num_dropped = self.model.index.num_ngrams - num_ngrams
        if num_dropped <= 0:
            return self.model
        highest_dropped_cost = self._nth_lowest_cost(num_dropped - 1)
        kept = [where_true(costs > highest_dropped_cost) for costs in self._pruning_costs]
        return self.model.subset(kept)

    def _nth_lowest_cost(self, rank: int) -> float:
        costs = np.concatenate(self._pruning_costs[1:])
        costs.partition(rank)
        return float(costs[rank])

    @cached_property
    def _pruning_costs(self) -> list[Doubles]:
        return self.model.pruning_costs(self.unigram)

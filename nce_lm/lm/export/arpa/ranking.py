"""Cuts a back-off model down to its most useful n-grams, by Stolcke's criterion."""

from dataclasses import dataclass

import numpy as np

from nce_lm.base.arrays import Doubles
from nce_lm.base.properties import cached_property
from nce_lm.lm.ngrams.backoff import BackoffModel


@dataclass(frozen=True)
class RankedModel:
    """A back-off model that can be cut at several sizes, and is ranked only once for all of them.

    Single words are always kept, so every number of n-grams here is of two words or more.
    """

    model: BackoffModel
    unigram: Doubles  # Each word's frequency.
    # The most n-grams that a file should have. The model has more if the network has added bigrams.
    max_ngrams: int

    def keep_best(self, num_ngrams: float) -> BackoffModel:
        """Return the model with at most that many n-grams."""
        if num_ngrams >= self.model.index.num_ngrams:
            return self.model
        highest_dropped_cost = self._descending_costs[max(int(num_ngrams), 0)]
        return self.model.subset([costs > highest_dropped_cost for costs in self._pruning_costs])

    @cached_property
    def _pruning_costs(self) -> list[Doubles]:
        return self.model.pruning_costs(self.unigram)

    @cached_property
    def _descending_costs(self) -> Doubles:
        """The costs of all the n-grams of two words or more. A model of order 1 has none."""
        costs = np.concatenate([np.zeros(0), *self._pruning_costs[1:]])
        return -np.sort(-costs)

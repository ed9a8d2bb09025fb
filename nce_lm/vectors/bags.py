"""Sums and averages groups of a table's rows, as torch's EmbeddingBag does.

A *bag* is a list of row numbers. A word is a bag of its character n-grams, and a sentence is a bag
of its words.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Floats, Ids, Indices

NO_ROW = -1  # In place of a row number, for an n-gram or a word that the table lacks.

_BLOCK_BAGS = 1024  # Bags are summed this many at a time, which bounds the temporary arrays.


class Bags(NamedTuple):
    """Several bags, end to end. Bag i has the rows `rows[starts[i]:starts[i + 1]]`."""

    starts: Ids  # (bags + 1,)
    rows: Ids

    @classmethod
    def from_pairs(cls, bag_ids: Indices, rows: Array, num_bags: int) -> "Bags":
        """Put `rows[i]` into the bag `bag_ids[i]`, unless it is `NO_ROW`. The order is kept."""
        has_row = rows != NO_ROW
        bag_ids = bag_ids[has_row]
        rows = rows[has_row]
        starts = np.append(0, np.bincount(bag_ids, minlength=num_bags).cumsum())
        rows_by_bag = rows[bag_ids.argsort(kind="stable")]
        return cls(starts.astype(np.int32), rows_by_bag.astype(np.int32))

    @property
    def sizes(self) -> Ids:
        """The number of rows in each bag."""
        return np.diff(self.starts)

    def row_counts(self, bag_counts: Array) -> Array:
        """Return how often each row is used, given how often each bag is."""
        return np.bincount(self.rows, np.repeat(bag_counts, self.sizes))

    def means(self, table: Floats) -> Floats:
        """Return the mean of each bag's rows, as (bags, dim). An empty bag gets zeros."""
        sizes = self.sizes
        sums = np.zeros((len(sizes), table.shape[1]), np.float32)
        for first in range(0, len(sizes), _BLOCK_BAGS):
            bag_ids = first + np.flatnonzero(sizes[first : first + _BLOCK_BAGS])
            # Add every bag's first row, then the second row of those that have one, and so on.
            for position in range(sizes[bag_ids].max(initial=0)):
                bag_ids = bag_ids[sizes[bag_ids] > position]
                sums[bag_ids] += table[self.rows[self.starts[bag_ids] + position]]
        sums /= np.maximum(sizes, 1)[:, None]
        return sums

    def sums_and_sizes(self, table: Floats) -> tuple[Floats, Floats]:
        """Return the sum of each bag's rows, as (bags, dim), and their number, as (bags, 1)."""
        sizes = self.sizes.astype(np.float32)[:, None]
        return self.means(table) * sizes, sizes

"""Sums and averages groups of a table's rows, as torch's EmbeddingBag does.

A *bag* is a list of row numbers. A word is a bag of its character n-grams, and a sentence is a bag
of its words.
"""

from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Floats, Ids, Indices

NO_ROW = -1  # In place of a row number, for an n-gram or a word that the table lacks.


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
        starts = np.zeros(num_bags + 1, np.int32)
        starts[1:] = np.bincount(bag_ids, minlength=num_bags).cumsum()
        rows_by_bag = rows[bag_ids.argsort(kind="stable")]
        return cls(starts, rows_by_bag.astype(np.int32))

    @property
    def sizes(self) -> Ids:
        """The number of rows in each bag."""
        return self.starts[1:] - self.starts[:-1]

    def row_counts(self, bag_counts: Array) -> Array:
        """Return how often each row is used, given how often each bag is."""
        return np.bincount(self.rows, np.repeat(bag_counts, self.sizes))

    def sums(self, table: Floats) -> Floats:
        """Return the sum of each bag's rows, as (bags, dim)."""
        dim = table.shape[1]
        sums = np.zeros((len(self.starts) - 1, dim), np.float32)
        table_bytes = np.ascontiguousarray(table, np.float32).view(np.uint8)
        core.add_bags(sums, table_bytes, dim, self.starts, self.rows)
        return sums

    def means(self, table: Floats) -> Floats:
        """Return the mean of each bag's rows, as (bags, dim). An empty bag gets zeros."""
        sums, sizes = self.sums_and_sizes(table)
        sums /= np.maximum(sizes, 1)
        return sums

    def sums_and_sizes(self, table: Floats) -> tuple[Floats, Floats]:
        """Return the sum of each bag's rows, as (bags, dim), and their number, as (bags, 1)."""
        return self.sums(table), self.sizes.astype(np.float32)[:, None]

"""Sums and averages groups of a table's rows, as torch's EmbeddingBag does.

A *bag* is a list of row numbers. A word is a bag of its character n-grams, and a text is a bag of
its tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Array, Booleans, Floats, Ids, Indices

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

    @classmethod
    def from_sizes(cls, sizes: Array, rows: Ids) -> "Bags":
        """Divide the rows among bags of those sizes."""
        return cls(np.append(0, sizes.cumsum()).astype(np.int32), rows)

    @classmethod
    def of_one_row_each(cls, rows: Array) -> "Bags":
        return cls(np.arange(len(rows) + 1, dtype=np.int32), rows.astype(np.int32))

    @classmethod
    def concatenate(cls, groups: Sequence["Bags"]) -> "Bags":
        """Return the bags of one group after those of another."""
        sizes = np.concatenate([bags.sizes for bags in groups])
        return cls.from_sizes(sizes, np.concatenate([bags.rows for bags in groups]))

    @property
    def sizes(self) -> Ids:
        """The number of rows in each bag."""
        return self.starts[1:] - self.starts[:-1]

    def bag_ids(self) -> Indices:
        """Return the bag that each entry of `rows` is in."""
        return np.arange(len(self.sizes)).repeat(self.sizes)

    def positions_in_bags(self) -> Ids:
        """Return how far each entry of `rows` is from the start of its bag."""
        return np.arange(len(self.rows), dtype=np.int32) - self.starts[:-1].repeat(self.sizes)

    def select(self, bag_ids: Indices) -> "Bags":
        """Return only those bags, in that order."""
        ends = self.starts[bag_ids + 1]
        sizes = ends - self.starts[bag_ids]
        # For each entry, how far its position in `rows` is from its position in the result.
        shifts = (ends - sizes.cumsum(dtype=np.int32)).repeat(sizes)
        return Bags.from_sizes(sizes, self.rows[shifts + np.arange(len(shifts), dtype=np.int32)])

    def keeping(self, is_kept: Booleans) -> "Bags":
        """Return the same bags, with only some of the entries of `rows`."""
        kept = np.flatnonzero(is_kept)
        return Bags(kept.searchsorted(self.starts).astype(np.int32), self.rows[kept])

    def joined(self, others: "Bags") -> "Bags":
        """Return bags that each have the rows of one of these, and of the other with its index."""
        num_bags = len(self.sizes)
        by_turns = np.arange(2 * num_bags).reshape(2, num_bags).T.ravel()
        halves = Bags.concatenate([self, others]).select(by_turns)
        return Bags(halves.starts[::2].copy(), halves.rows)

    def row_counts(self, bag_counts: Array) -> Array:
        """Return how often each row is used, given how often each bag is."""
        return np.bincount(self.rows, np.repeat(bag_counts, self.sizes))

    def sums(self, table: Floats) -> Floats:
        """Return the sum of each bag's rows, as (bags, dim)."""
        sums = np.empty((len(self.starts) - 1, table.shape[1]), np.float32)
        float_table(table).sum_bags(self.starts, self.rows, False, sums)
        return sums

    def means(self, table: Floats) -> Floats:
        """Return the mean of each bag's rows, as (bags, dim). An empty bag gets zeros."""
        sums, sizes = self.sums_and_sizes(table)
        sums /= np.maximum(sizes, 1)
        return sums

    def sums_and_sizes(self, table: Floats) -> tuple[Floats, Floats]:
        """Return the sum of each bag's rows, as (bags, dim), and their number, as (bags, 1)."""
        return self.sums(table), self.sizes.astype(np.float32)[:, None]


def float_table(rows: Floats) -> core.EmbeddingTable:
    """Return the core's view of a table of (rows, dim) numbers."""
    # It is given as bytes, since one that is mapped from fastText's file need not be aligned.
    row_bytes = np.ascontiguousarray(rows, np.float32).view(np.uint8)
    return core.EmbeddingTable([(len(rows), 32, row_bytes, (), ())], *rows.shape)

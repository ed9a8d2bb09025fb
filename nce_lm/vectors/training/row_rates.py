"""Gives each row of the two tables its own factor on the learning rate.

A rare row has few steps in which to get anywhere, and a frequent one has many to average over. So a
row that is used n times in an epoch learns at (500 / n)^0.4 times the rate, within two limits.

After --init-from, that is also multiplied by the row's *plasticity*: the new text's fraction of all
the text that the row has been seen in. So a well-trained word hardly moves, and a new one is free.
"""

from dataclasses import dataclass

import numpy as np

from nce_lm.base.arrays import Doubles, Floats, Integers

_PIVOT_COUNT = 500  # A row that is used this often in an epoch has a factor of 1.
_RATE_POWER = 0.4
_MAX_FACTOR = 3.0
# All of a row's updates in a batch are computed from where it stood before the batch, so a frequent
# row would overshoot. Its factor times its expected count in a batch is kept under this.
_MAX_FACTOR_PER_BATCH = 4.0

_TINY_COUNT = 1e-9  # It gives a plasticity of 1, and not 0 / 0, to a row that was never seen.


@dataclass(frozen=True)
class RowUsage:
    """What the rates of one table's rows depend on."""

    counts: Doubles  # (rows,): the expected uses in an epoch, after subsampling.
    plasticity: Doubles | float = 1.0

    def rate_factors(self, batches_per_epoch: float) -> Floats:
        """Return each row's factor on the learning rate."""
        counts = self.counts + 1  # An unused row must not divide by zero.
        limits = np.minimum(_MAX_FACTOR, _MAX_FACTOR_PER_BATCH * batches_per_epoch / counts)
        factors = np.minimum((_PIVOT_COUNT / counts) ** _RATE_POWER, limits)
        return np.asarray(factors * self.plasticity, np.float32)


def plasticity(new_counts: Integers | Doubles, old_counts: Doubles, epochs: float) -> Doubles:
    """Return new / (new + epochs · old) for each row.

    More passes over the new text must not count as more text, so the old counts are scaled too.
    """
    new = new_counts + _TINY_COUNT
    return new / (new + max(epochs, 1) * old_counts)

"""Rank correlation."""

import numpy as np

from nce_lm.base.arrays import Array, Doubles


def spearman(first: Array, second: Array) -> float | None:
    """Return Spearman's rank correlation, or None if either series is constant."""
    if len(np.unique(first)) < 2 or len(np.unique(second)) < 2:
        return None
    return float(np.corrcoef(_sorted_positions(first), _sorted_positions(second))[0, 1])


def _sorted_positions(values: Array) -> Doubles:
    """Return where each value falls in sorted order. Equal values get the middle of their span."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2

"""Updates only the rows of a table that a step touched."""

from collections.abc import Sequence

import torch
from torch import Tensor

BETA = 0.99
EPSILON = 1e-9


class RowRmsProp:
    """RMSProp with one running mean square for each row. A row ages only when it is touched."""

    def __init__(self, table: Tensor, weight_decay: float) -> None:
        self.table = table
        self.weight_decay = weight_decay
        # The second column is the running mean of 1, which corrects the first one's bias.
        self.moments = table.new_zeros(len(table), 2)

    def step(self, ids: Tensor, gradients: Tensor, rate: float) -> None:
        """An id that repeats must have the same, whole gradient each time."""
        moments = self.moments.index_select(0, ids).mul_(BETA)
        squares = torch.linalg.vector_norm(gradients, dim=1).square_()
        moments[:, 0].add_(squares, alpha=(1 - BETA) / gradients.shape[1])
        moments[:, 1].add_(1 - BETA)
        spread = (moments[:, :1] / moments[:, 1:]).sqrt_().add_(EPSILON)
        rows = self.table.index_select(0, ids).mul_(1 - rate * self.weight_decay)
        self.table.index_copy_(0, ids, rows.addcdiv_(gradients, spread, value=-rate))
        self.moments.index_copy_(0, ids, moments)


def sum_by_row(
    lookups: Sequence[tuple[Tensor, Tensor]], *, fixed_shapes: bool
) -> tuple[Tensor, Tensor]:
    """Adds up the gradients of each id.

    With `fixed_shapes` every id keeps its place and carries its sum, since how many are distinct
    is known only on the device.
    """
    ids = torch.cat([ids for ids, _ in lookups])
    if fixed_shapes:
        slots = torch.searchsorted(ids.sort().values, ids)
    else:
        ids, slots = ids.unique(return_inverse=True)
    sums = lookups[0][1].new_zeros(len(ids), lookups[0][1].shape[1])
    parts = slots.split([len(gradients) for _, gradients in lookups])
    for part, (_, gradients) in zip(parts, lookups, strict=True):
        sums.index_add_(0, part, gradients)
    return ids, sums.index_select(0, slots) if fixed_shapes else sums

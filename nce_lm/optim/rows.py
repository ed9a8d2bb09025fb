"""Updates only the rows of a table that a step touched."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

BETA = 0.99
EPSILON = 1e-9


class RowRmsProp:
    """RMSProp with one running mean square for each row, which ages only when it is touched.

    Weight decay is owed by every row at every step, and paid when the row is next touched. So
    rare words, which overfit first, shrink as fast as frequent ones.
    """

    def __init__(self, table: Tensor, weight_decay: float) -> None:
        self.table = table
        self.weight_decay = weight_decay
        self.decay_due = np.zeros(())
        # The mean square; the same mean of 1, which corrects its bias; and the decay paid.
        self.rows = table.new_zeros(len(table), 3)

    def state(self) -> dict[str, Tensor]:
        """Its own tensors, so that writing to them restores it."""
        return {"rows": self.rows, "decay_due": torch.from_numpy(self.decay_due)}

    def step(self, ids: Tensor, gradients: Tensor, rate: float) -> None:
        """An id that repeats must have the same, whole gradient each time."""
        self.decay_due += rate * self.weight_decay
        due, state = float(self.decay_due), self.rows.index_select(0, ids)
        square, weight, paid = state.split(1, dim=1)
        norm = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        square.mul_(BETA).addcmul_(norm, norm, value=(1 - BETA) / gradients.shape[1])
        weight.mul_(BETA).add_(1 - BETA)
        rows = self.table.index_select(0, ids).mul_((paid - due).exp_())
        rows.addcdiv_(gradients, (square / weight).sqrt_().add_(EPSILON), value=-rate)
        paid.fill_(due)
        self.table.index_copy_(0, ids, rows)
        self.rows.index_copy_(0, ids, state)


def sum_at_first_places(lookups: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The ids in order. The first of each has its gradients' sum, and its repeats have zeros."""
    ids = torch.cat([ids for ids, _ in lookups])
    ordered = ids.sort().values
    return ordered, _summed(lookups, torch.searchsorted(ordered, ids), len(ids))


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
    sums = _summed(lookups, slots, len(ids))
    return ids, sums.index_select(0, slots) if fixed_shapes else sums


def _summed(lookups: Sequence[tuple[Tensor, Tensor]], slots: Tensor, count: int) -> Tensor:
    sums = lookups[0][1].new_zeros(count, lookups[0][1].shape[1], dtype=torch.float32)
    parts = slots.split([len(gradients) for _, gradients in lookups])
    for part, (_, gradients) in zip(parts, lookups, strict=True):
        sums.index_add_(0, part, gradients.float())
    return sums

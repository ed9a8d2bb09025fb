"""One optimizer for dense weights, and one for the rows of a table.

`advance` counts a step on the host, and returns the figures that change from step to step. `step`
takes them as a tensor on the device, so that a CUDA graph of it stays right.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Adam:
    """AdamW for the dense weights; only matrices decay.

    Making any `torch.optim` optimizer imports the compiler, which takes longer than preparing
    a small corpus.
    """

    betas, epsilon = (0.9, 0.99), 1e-8

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self.weights = list(weights)
        self.weight_decay = weight_decay
        self.steps = np.zeros((), np.int64)
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]

    def state(self) -> dict[str, Tensor]:
        state = {f"mean.{index}": mean for index, mean in enumerate(self.means)}
        state |= {f"square.{index}": square for index, square in enumerate(self.squares)}
        return state | {"steps": torch.from_numpy(self.steps)}

    def advance(self, rate: float) -> list[float]:
        self.steps += 1
        return [rate, int(self.steps)]

    @torch.no_grad()
    def step(self, figures: Tensor) -> None:
        (rate, steps), (beta1, beta2) = figures, self.betas
        settings: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "eps": self.epsilon}
        settings |= {"lr": rate, "amsgrad": False, "maximize": False}
        groups = defaultdict(list)
        for weight, mean, square in zip(self.weights, self.means, self.squares, strict=True):
            if weight.grad is not None:
                decay = self.weight_decay if weight.dim() > 1 else 0.0
                groups[decay].append((weight, weight.grad, mean, square, steps))
                weight.grad = None
        for decay, group in groups.items():
            weights, gradients, means, squares, counts = map(list, zip(*group, strict=True))
            tensors = weights, gradients, means, squares
            torch._fused_adamw_(*tensors, [], counts, weight_decay=decay, **settings)


class RowRmsProp:
    """RMSProp with one running mean square for each row, which ages only when it is touched.

    Weight decay is owed by every row at every step, and paid when the row is next touched. So
    rare words, which overfit first, shrink as fast as frequent ones.
    """

    beta, epsilon = 0.99, 1e-9

    def __init__(self, table: Tensor, weight_decay: float) -> None:
        self.table = table
        self.weight_decay = weight_decay
        self.decay_due = np.zeros(())
        # The mean square; the same mean of 1, which corrects its bias; and the decay paid.
        self.rows = table.new_zeros(len(table), 3)

    def state(self) -> dict[str, Tensor]:
        return {"rows": self.rows, "decay_due": torch.from_numpy(self.decay_due)}

    def advance(self, rate: float) -> list[float]:
        """Minus the rate, what a row's state keeps of itself, and what is added to that."""
        self.decay_due += rate * self.weight_decay
        return [-rate, self.beta, self.beta, 0, 0, 1 - self.beta, float(self.decay_due)]

    def step(self, ids: Tensor, gradients: Tensor, figures: Tensor) -> None:
        """An id that repeats must have the same, whole gradient each time."""
        descent, kept, added = figures.split([1, 3, 3])
        before = self.rows.index_select(0, ids)
        state = torch.addcmul(added, before, kept)
        square, weight, paid = state.split(1, dim=1)
        norm = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        square.addcmul_(norm, norm, value=(1 - self.beta) / gradients.shape[1])
        rows = self.table.index_select(0, ids).mul_((before[:, 2:] - paid).exp_())
        rows.addcmul_(gradients, descent / (square / weight).sqrt_().add_(self.epsilon))
        self.table.index_copy_(0, ids, rows)
        self.rows.index_copy_(0, ids, state)

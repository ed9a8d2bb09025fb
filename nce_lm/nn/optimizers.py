"""One optimizer for dense weights, and one for the rows of a table."""

from collections.abc import Iterable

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

    def advance(self, rate: float) -> tuple[float, float, float]:
        """Counts a step. Returns its factor of decay, and its rate and epsilon without bias."""
        self.steps += 1
        mean_bias, square_bias = (1 - beta ** int(self.steps) for beta in self.betas)
        spread = square_bias**0.5
        return 1 - rate * self.weight_decay, rate * spread / mean_bias, self.epsilon * spread

    @torch.no_grad()
    def step(self, rate: float) -> None:
        shrinking, rate, epsilon = self.advance(rate)
        rows = zip(self.weights, self.means, self.squares, strict=True)
        learnt = [(x, x.grad, mean, square) for x, mean, square in rows if x.grad is not None]
        weights, gradients, means, squares = map(list, zip(*learnt, strict=True))
        # A GPU launches each of these once for all the weights.
        torch._foreach_lerp_(means, gradients, 1 - self.betas[0])
        torch._foreach_lerp_(squares, torch._foreach_pow(gradients, 2), 1 - self.betas[1])
        torch._foreach_mul_(weights, [shrinking if x.dim() > 1 else 1.0 for x in weights])
        torch._foreach_add_(spreads := torch._foreach_sqrt(squares), epsilon)
        torch._foreach_addcdiv_(weights, means, spreads, -rate)
        for weight in weights:
            weight.grad = None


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

    def advance(self, rate: float) -> float:
        """Returns the decay that is due from the start up to this step."""
        self.decay_due += rate * self.weight_decay
        return float(self.decay_due)

    def step(self, ids: Tensor, gradients: Tensor, rate: float) -> None:
        """An id that repeats must have the same, whole gradient each time."""
        due, state = self.advance(rate), self.rows.index_select(0, ids)
        square, weight, paid = state.split(1, dim=1)
        norm = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        square.mul_(self.beta).addcmul_(norm, norm, value=(1 - self.beta) / gradients.shape[1])
        weight.mul_(self.beta).add_(1 - self.beta)
        rows = self.table.index_select(0, ids).mul_((paid - due).exp_())
        rows.addcdiv_(gradients, (square / weight).sqrt_().add_(self.epsilon), value=-rate)
        paid.fill_(due)
        self.table.index_copy_(0, ids, rows)
        self.rows.index_copy_(0, ids, state)

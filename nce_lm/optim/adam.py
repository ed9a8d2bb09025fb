from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

BETAS = 0.9, 0.99
EPSILON = 1e-8


class Adam:
    """AdamW for the dense weights; only matrices decay.

    Making any `torch.optim` optimizer imports the compiler, which takes longer than preparing
    a small corpus.
    """

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self.weights = list(weights)
        self.weight_decay = weight_decay
        self.steps = np.zeros((), np.int64)
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]

    def state(self) -> dict[str, Tensor]:
        """Its own tensors, so that writing to them restores it."""
        state = {f"mean.{index}": mean for index, mean in enumerate(self.means)}
        state |= {f"square.{index}": square for index, square in enumerate(self.squares)}
        return state | {"steps": torch.from_numpy(self.steps)}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.steps += 1
        mean_bias, square_bias = (1 - beta ** int(self.steps) for beta in BETAS)
        for weight, mean, square in zip(self.weights, self.means, self.squares, strict=True):
            if (gradient := weight.grad) is None:
                continue
            weight.grad = None
            mean.lerp_(gradient, 1 - BETAS[0])
            square.lerp_(gradient.square(), 1 - BETAS[1])
            if weight.dim() > 1:
                weight.mul_(1 - rate * self.weight_decay)
            spread = square.sqrt().add_(EPSILON * square_bias**0.5)
            weight.addcdiv_(mean, spread, value=-rate * square_bias**0.5 / mean_bias)

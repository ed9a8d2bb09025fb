"""One optimizer for the network's dense weights, and one for the rows of a table of word vectors.

Each splits a step in two, so that the second half can be replayed as a CUDA graph. `advance` runs
on the host: it counts the step, and returns the *step constants*, the numbers that change from one
step to the next. `step` takes them as a tensor on the device. A graph would freeze Python numbers.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.optim.adamw import adamw


class AdamW:
    """AdamW for the dense weights. Weight decay applies only to matrices.

    It calls the functional form of torch's AdamW. Making a `torch.optim.AdamW` would import torch's
    compiler, which takes longer than preparing a small corpus.
    """

    beta1 = 0.9
    beta2 = 0.99
    epsilon = 1e-8

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self.weights = list(weights)
        self.weight_decay = weight_decay
        self.num_steps = np.zeros((), np.int64)  # an array, so that `state` can share its memory
        self.first_moments = [torch.zeros_like(weight) for weight in self.weights]
        self.second_moments = [torch.zeros_like(weight) for weight in self.weights]

    def state(self) -> dict[str, Tensor]:
        """Return the state by its stored names. Writing to these tensors restores it."""
        state = {f"mean.{index}": moment for index, moment in enumerate(self.first_moments)}
        state |= {f"square.{index}": moment for index, moment in enumerate(self.second_moments)}
        state["steps"] = torch.from_numpy(self.num_steps)
        return state

    def advance(self, learning_rate: float) -> list[float]:
        """Count a step, and return its constants: the learning rate, and the steps before it."""
        earlier_steps = int(self.num_steps)
        self.num_steps += 1
        return [learning_rate, earlier_steps]

    @torch.no_grad()
    def step(self, step_constants: Tensor) -> None:
        """Update each weight that has a gradient, and clear the gradient."""
        learning_rate, earlier_steps = step_constants
        # One call of the kernel takes many tensors, but only one weight decay.
        indices_by_decay = defaultdict(list)
        for index, weight in enumerate(self.weights):
            if weight.grad is not None:
                decay = self.weight_decay if weight.dim() > 1 else 0.0
                indices_by_decay[decay].append(index)

        for decay, indices in indices_by_decay.items():
            weights = [self.weights[index] for index in indices]
            # torch adds 1 to each weight's count of steps, so each needs a copy of its own.
            step_counts = earlier_steps.expand(len(weights)).clone().unbind()
            adamw(
                weights,
                grads=[weight.grad for weight in weights if weight.grad is not None],
                exp_avgs=[self.first_moments[index] for index in indices],
                exp_avg_sqs=[self.second_moments[index] for index in indices],
                max_exp_avg_sqs=[],
                state_steps=list(step_counts),
                fused=True,
                lr=learning_rate,
                beta1=self.beta1,
                beta2=self.beta2,
                weight_decay=decay,
                eps=self.epsilon,
                amsgrad=False,
                maximize=False,
            )
            for weight in weights:
                weight.grad = None


class RowRmsProp:
    """RMSProp for a table, which reads and writes only the rows that have a gradient.

    Each row has three numbers of state. A step that gives the row a gradient g does this:

        mean_square ← β · mean_square + (1 - β) · mean(g²)
        correction  ← β · correction + (1 - β)
        row         ← row · exp(decay_paid - decay_due)
        row         ← row - rate · g / (√(mean_square / correction) + ε)
        decay_paid  ← decay_due

    `correction` undoes the bias of a running mean that started at zero, as in Adam.

    `decay_due` is the sum of rate · weight_decay over all steps so far. So a row pays for the steps
    that it missed when it is next touched, and rare words, which overfit first, shrink as fast as
    frequent ones.
    """

    beta = 0.99
    epsilon = 1e-9

    def __init__(self, table: Tensor, weight_decay: float) -> None:
        self.table = table
        self.weight_decay = weight_decay
        self.decay_due = np.zeros(())  # an array, so that `state` can share its memory
        self.row_states = table.new_zeros(len(table), 3)  # mean_square, correction, decay_paid

    def state(self) -> dict[str, Tensor]:
        """Return the state by its stored names. Writing to these tensors restores it."""
        return {"rows": self.row_states, "decay_due": torch.from_numpy(self.decay_due)}

    def advance(self, learning_rate: float) -> list[float]:
        """Count a step, and return its seven constants.

        After the negated rate come three factors and three addends. With them, one operation
        (state · factors + addends) does all of the state's update but the term in g².
        """
        self.decay_due += learning_rate * self.weight_decay
        factors = [self.beta, self.beta, 0]
        addends = [0, 1 - self.beta, float(self.decay_due)]
        return [-learning_rate, *factors, *addends]

    def step(self, ids: Tensor, gradients: Tensor, step_constants: Tensor) -> None:
        """Update the rows `ids` by their [len(ids), dim] gradients.

        An id may repeat, but each of its copies must then carry the row's whole gradient.
        """
        negated_rate, factors, addends = step_constants.split([1, 3, 3])
        old_states = self.row_states.index_select(0, ids)
        new_states = torch.addcmul(addends, old_states, factors)
        mean_square, correction, decay_due = new_states.split(1, dim=1)  # views of `new_states`
        norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
        mean_square.addcmul_(norms, norms, value=(1 - self.beta) / gradients.shape[1])

        decay_paid = old_states[:, 2:]
        decay_factors = (decay_paid - decay_due).exp_()
        # With one id in each bag, this gathers the rows and scales them in a single pass.
        rows = embedding_bag(
            ids.unsqueeze(1), self.table, mode="sum", per_sample_weights=decay_factors
        )
        root_mean_square = (mean_square / correction).sqrt_().add_(self.epsilon)
        rows.addcmul_(gradients, negated_rate / root_mean_square)
        self.table.index_copy_(0, ids, rows)
        self.row_states.index_copy_(0, ids, new_states)

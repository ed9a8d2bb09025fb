"""One step of training, in plain torch, on any device. With NCE, nothing in it is O(V)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nce_lm import core
from nce_lm.base.arrays import Array
from nce_lm.config.schema import Config
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.lm.nn.model import Batch, Prediction, TorchModel
from nce_lm.lm.nn.networks import NetworkState
from nce_lm.lm.nn.optimizers import AdamW, RowRmsProp
from nce_lm.lm.training.learner import MIN_SOFTMAX_WEIGHT
from nce_lm.nce.noise import NOISES, CorpusStatistics
from nce_lm.nce.objectives import score_against_noise, score_against_vocabulary
from nce_lm.nce.softmax import SoftmaxOutput
from nce_lm.text.encoded_text import TargetTokens


class TorchStep:
    def __init__(
        self, model: TorchModel, corpus: CorpusStatistics, plan: Config, runtime: TorchRuntime
    ) -> None:
        train = plan.train
        assert train.learning_rate and train.row_learning_rate
        self.model = model
        self.runtime = runtime
        self.objective = plan.objective
        self.noise = NOISES[plan.noise.name](corpus, plan.noise, runtime.device)
        self.noise.merges_repeats &= runtime.ranks.count == 1  # ranks exchange tensors of one shape
        self.activation_penalty = train.activation_penalty
        self.dense = AdamW(model.parameters(), train.weight_decay or 0.0)
        self.rows = [RowRmsProp(t.weight, train.row_weight_decay or 0.0) for t in model.tables]
        self.rates = train.learning_rate, train.row_learning_rate
        self.generator = runtime.generator(train.seed)
        self.state: NetworkState = ()

    def __call__(self, batch: Batch, rate_factor: float) -> Tensor:
        """Learns from the batch. Returns the objective's mean loss, still on the device."""
        return self.learn(batch.to(self.runtime.device), self.advance(rate_factor))

    def advance(self, rate_factor: float) -> Tensor:
        """Counts a step, and returns the optimizers' figures for it."""
        dense = self.dense.advance(self.rates[0] * rate_factor)
        alike = [rows.advance(self.rates[1] * rate_factor) for rows in self.rows]
        return self.runtime.to_device(np.array(dense + alike[0], np.float32))

    def learn(self, batch: Batch, figures: Tensor) -> Tensor:
        """The device's part of a step: the same operators on the same shapes every time."""
        normalise = partial(self._by_objective, batch.inputs)
        prediction = self.model(batch, normalise, self.state, self.runtime.dtype, self.generator)
        self.state = prediction.state
        shown, loss = self.losses(prediction)
        loss.backward()
        self.runtime.ranks.average(
            [shown, *(x.grad for x in self.dense.weights if x.grad is not None)]
        )
        self.dense.step(figures[:2])
        for table, rows in zip(self.model.tables, self.rows, strict=True):
            lookups = self._of_all_ranks(table.take_gradients())
            ids, gradients = _sum_by_row(lookups, fixed_shapes=not self.noise.merges_repeats)
            rows.step(ids, gradients, figures[2:])
        return shown

    def losses(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """The objective's, to be shown, and the one to learn from, which adds the gate's."""
        hidden, _, softmax, mixture = prediction
        assert softmax.losses is not None
        shown = whole = softmax.losses.mean()
        if mixture:
            weights = MIN_SOFTMAX_WEIGHT + (1 - MIN_SOFTMAX_WEIGHT) * mixture.softmax_posteriors
            whole = (weights * softmax.losses - mixture.log_probs).mean()
        if self.activation_penalty:
            cost = self.activation_penalty * hidden.float().square().mean()
            shown, whole = shown + cost, whole + cost
        return shown.detach(), whole

    def optimizer_state(self) -> dict[str, Tensor]:
        """Their own tensors, so that writing to them restores them."""
        parts = {f"table{index}": rows.state() for index, rows in enumerate(self.rows)}
        parts["dense"] = self.dense.state()
        return {f"{part}.{name}": x for part, state in parts.items() for name, x in state.items()}

    def _by_objective(self, inputs: Tensor, hidden: Tensor, targets: Tensor) -> SoftmaxOutput:
        lookup, objective = self.model.lookup, self.objective
        if objective.name == "softmax":
            return score_against_vocabulary(
                hidden, targets, self.noise.vocabulary_size, lookup, objective.log_z_penalty
            )
        return score_against_noise(
            hidden, targets, self.noise(targets, inputs, self.generator), lookup, objective
        )

    def _of_all_ranks(self, lookups: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """A GPU adds up repeated ids in no fixed order, and ranks that did so apart would drift
        apart. So each rank adds up its own first, and all then add the same numbers, rank by rank.
        """
        ranks = self.runtime.ranks
        if ranks.count == 1:
            return lookups
        ids = torch.cat([ids for ids, _ in lookups])
        ordered = ids.sort().values
        # The first of each id has its sum, and its repeats have zeros.
        sums = _summed(lookups, torch.searchsorted(ordered, ids), len(ids))
        shares = sums.div_(ranks.count).to(self.runtime.dtype)
        return list(zip(ranks.gather_tensor(ordered), ranks.gather_tensor(shares), strict=True))


def make_torch_batch(
    tokens: TargetTokens, counted: tuple[object, ...], runtime: TorchRuntime
) -> Batch:
    """With what the counts would say of each token if it had not been counted."""
    inputs, targets = tokens.inputs.astype(np.int64), tokens.targets.astype(np.int64)
    arrays: list[Array] = [inputs, tokens.resets_history, targets]
    if counted[0]:
        features = core.compute_leave_one_out_features(counted, tokens.positions, inputs.shape[1])
        arrays.append(features.reshape(*inputs.shape, -1))
    return Batch(*map(runtime.pinned, arrays))


def _sum_by_row(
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

"""One step of training, in plain torch, on any device. With NCE, nothing in it is O(V)."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from nce_lm.config.schema import Config
from nce_lm.models.language_model import LanguageModel
from nce_lm.models.network import State
from nce_lm.noise import NOISES, Statistics
from nce_lm.objectives.words import sampled_losses, softmax_losses
from nce_lm.optim.adam import Adam
from nce_lm.optim.rows import RowRmsProp, sum_at_first_places, sum_by_row
from nce_lm.runtime.device import Runtime

# Inputs, targets and starts. With counts, also the words before each target, and whether it is
# counted.
Batch = Iterable[NDArray[Any] | Tensor]

# The softmax learns from each token as far as the mixture relies on it there, and at least this
# much. Otherwise the counts, which are good from the start, would leave it little to learn from.
_LEAST_RELIANCE = 0.5


class Step:
    def __init__(
        self, model: LanguageModel, corpus: Statistics, plan: Config, runtime: Runtime
    ) -> None:
        train, objective = plan.train, plan.objective
        assert train.learning_rate and train.row_learning_rate
        self.model = model
        self.runtime = runtime
        self.objective = objective
        model.gamma.requires_grad_(objective.learns_gamma)
        if objective.gamma is not None:
            model.gamma.fill_(objective.gamma)
        self.noise = NOISES[plan.noise.name](corpus, plan.noise, runtime.device)
        self.noise.merges &= runtime.ranks.count == 1  # ranks exchange tensors of one shape
        self.activation_penalty = train.activation_penalty
        self.dense = Adam(model.parameters(), train.weight_decay or 0.0)
        self.rows = [RowRmsProp(t.weight, train.row_weight_decay or 0.0) for t in model.tables]
        self.rates = train.learning_rate, train.row_learning_rate
        self.generator = runtime.generator(train.seed)
        self.state: State = ()

    def __call__(self, batch: Batch, rate_factor: float) -> Tensor:
        """Learns from the batch. Returns its mean loss, still on the device."""
        loss, whole = self.losses(batch)
        whole.backward()
        self.runtime.ranks.average(
            [loss, *(x.grad for x in self.dense.weights if x.grad is not None)]
        )
        self.dense.step(self.rates[0] * rate_factor)
        for table, rows in zip(self.model.tables, self.rows, strict=True):
            lookups = self._of_all_ranks(table.take_gradients())
            ids, gradients = sum_by_row(lookups, fixed_shapes=not self.noise.merges)
            rows.step(ids, gradients, self.rates[1] * rate_factor)
        return loss

    def optimizer_state(self) -> dict[str, Tensor]:
        parts = {f"table{index}": rows.state() for index, rows in enumerate(self.rows)}
        parts["dense"] = self.dense.state()
        return {f"{part}.{name}": x for part, state in parts.items() for name, x in state.items()}

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The objective's, to be shown, and the one to learn from, which adds the gate's."""
        inputs, targets, starts, *counted = map(self.runtime.tensor, batch)
        inputs, targets, lookup = inputs.long(), targets.long(), self.model.lookup
        with self.runtime.autocast():
            hidden, self.state = self.model(inputs, starts, self.state, self.generator)
        if self.objective.name == "softmax":
            penalty = self.objective.log_z_penalty
            losses = softmax_losses(hidden, targets, self.noise.size, lookup, penalty)
        else:
            draws = self.noise(targets, inputs, self.generator)
            losses = sampled_losses(hidden, targets, draws, lookup, self.objective)
        shown = whole = losses.each.mean()
        if gate := self.model.gate:
            before, is_counted = counted
            evidence = self.model.ngrams.evidence(before, targets, is_counted)
            mixture = gate(hidden, evidence, losses.log_probs())
            weights = _LEAST_RELIANCE + (1 - _LEAST_RELIANCE) * mixture.reliance
            whole = (weights * losses.each - mixture.log_probs).mean()
        if self.activation_penalty:
            cost = self.activation_penalty * hidden.float().square().mean()
            shown, whole = shown + cost, whole + cost
        return shown.detach(), whole

    def _of_all_ranks(self, lookups: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """A GPU adds up repeated ids in no fixed order, and ranks that did so apart would drift
        apart. So each rank adds up its own first, and all then add the same numbers, rank by rank.
        """
        ranks = self.runtime.ranks
        if ranks.count == 1:
            return lookups
        ids, sums = sum_at_first_places(lookups)
        shares = sums.div_(ranks.count).to(self.runtime.dtype)
        return list(zip(ranks.gather_tensor(ids), ranks.gather_tensor(shares), strict=True))

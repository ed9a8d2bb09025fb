"""One step of training in plain torch, on any device. It is the reference for the core's step.

The dense weights get their gradients from autograd as usual, and AdamW updates them. A table of
word vectors gets gradients only for the rows that were looked up, and RMSProp updates only those.
So with NCE, no part of a step takes time in proportion to the size of the vocabulary.

On a GPU, a step runs the same operators on the same shapes every time, and reads nothing back. So
the host never waits for the device, and `graphs.py` can record the step.
"""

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
from nce_lm.lm.training.learner import CountedCorpus, min_softmax_weight
from nce_lm.nce.noise import NOISES, CorpusStatistics
from nce_lm.nce.objectives import score_against_noise, score_against_vocabulary
from nce_lm.nce.softmax import SoftmaxOutput
from nce_lm.text.encoded_text import TargetTokens

# The ids that one look-up in a table read, which may repeat, and their [ids, dim] gradients.
RowGradients = tuple[Tensor, Tensor]

_NUM_DENSE_CONSTANTS = 2  # A step's constants are AdamW's, and then those of RMSProp.


class TorchStep:
    """Holds a model with its noise and its optimizers. Each call takes one step."""

    def __init__(
        self, model: TorchModel, corpus: CorpusStatistics, config: Config, runtime: TorchRuntime
    ) -> None:
        train = config.train
        assert train.learning_rate and train.row_learning_rate
        self.model = model
        self.runtime = runtime
        self.objective = config.objective
        self.activation_penalty = train.activation_penalty
        self.min_softmax_weight = min_softmax_weight(config)
        self.noise = NOISES[config.noise.name](corpus, config.noise, runtime.device)
        if runtime.ranks.count > 1:  # The ranks must exchange tensors of one shape.
            self.noise.merges_repeats = False

        self.dense_rate = train.learning_rate
        self.row_rate = train.row_learning_rate
        self.dense_optimizer = AdamW(model.parameters(), train.weight_decay or 0.0)
        row_decay = train.row_weight_decay or 0.0
        self.row_optimizers = [RowRmsProp(table.weight, row_decay) for table in model.tables]

        self.generator = runtime.generator(train.seed)  # For the noise and for dropout.
        self.recurrent_state: NetworkState = ()  # It is carried from each batch to the next.

    def __call__(self, batch: Batch, rate_factor: float) -> Tensor:
        """Learn from the batch, and return the objective's mean loss, still on the device."""
        return self.learn(batch.to(self.runtime.device), self.advance(rate_factor))

    def advance(self, rate_factor: float) -> Tensor:
        """Do the host's part of a step: count it, and return the optimizers' step constants."""
        dense_constants = self.dense_optimizer.advance(self.dense_rate * rate_factor)
        row_rate = self.row_rate * rate_factor
        # Every table must count the step, but all give the same constants.
        row_constants, *_ = [optimizer.advance(row_rate) for optimizer in self.row_optimizers]
        return self.runtime.to_device(np.array(dense_constants + row_constants, np.float32))

    def learn(self, batch: Batch, step_constants: Tensor) -> Tensor:
        """Do the device's part of a step, and return the objective's mean loss."""
        normalise = partial(self._apply_objective, batch.inputs)
        prediction = self.model(
            batch, normalise, self.recurrent_state, self.runtime.dtype, self.generator
        )
        self.recurrent_state = prediction.state
        reported_loss, training_loss = self._losses(prediction)
        training_loss.backward()

        dense_weights = self.dense_optimizer.weights
        dense_gradients = [weight.grad for weight in dense_weights if weight.grad is not None]
        self.runtime.ranks.average([reported_loss, *dense_gradients])
        self.dense_optimizer.step(step_constants[:_NUM_DENSE_CONSTANTS])

        for table, optimizer in zip(self.model.tables, self.row_optimizers, strict=True):
            lookups = self._gather_from_all_ranks(table.take_gradients())
            ids, gradients = _sum_by_id(lookups, keeps_repeats=not self.noise.merges_repeats)
            optimizer.step(ids, gradients, step_constants[_NUM_DENSE_CONSTANTS:])
        return reported_loss

    def optimizer_state(self) -> dict[str, Tensor]:
        """Return the optimizers' tensors by their stored names. Writing to them restores them."""
        optimizers: dict[str, AdamW | RowRmsProp] = {
            f"table{index}": optimizer for index, optimizer in enumerate(self.row_optimizers)
        }
        optimizers["dense"] = self.dense_optimizer
        state: dict[str, Tensor] = {}
        for prefix, optimizer in optimizers.items():
            state |= {f"{prefix}.{name}": tensor for name, tensor in optimizer.state().items()}
        return state

    def _apply_objective(self, inputs: Tensor, hidden: Tensor, targets: Tensor) -> SoftmaxOutput:
        """Return each target's loss under the objective, and its probability under the softmax."""
        lookup, objective = self.model.lookup, self.objective
        if objective.name == "softmax":
            return score_against_vocabulary(
                hidden, targets, self.noise.vocabulary_size, lookup, objective.log_z_penalty
            )
        draws = self.noise(targets, inputs, self.generator)
        return score_against_noise(hidden, targets, draws, lookup, objective)

    def _losses(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """Return the loss to report, and the loss to learn from. They differ if there is a gate.

            reported = mean(objective's loss)
            training = mean(weight · objective's loss - ln p(target))

        The gate learns from the second term, and the softmax from the first. `learner.py`
        explains the weight. Both losses also have the activation penalty added.
        """
        token_losses = prediction.softmax.losses
        assert token_losses is not None
        reported = token_losses.mean()
        training = reported
        gated = prediction.gated
        if gated:
            min_weight = self.min_softmax_weight
            weights = min_weight + (1 - min_weight) * gated.softmax_posteriors
            training = (weights * token_losses - gated.log_probs).mean()
        if self.activation_penalty:
            penalty = self.activation_penalty * prediction.hidden.float().square().mean()
            reported = reported + penalty
            training = training + penalty
        return reported.detach(), training

    def _gather_from_all_ranks(self, lookups: list[RowGradients]) -> list[RowGradients]:
        """Return one entry for each rank, with its gradients divided by the number of ranks.

        A GPU adds up repeated ids in no fixed order, so if each rank added up everyone's, their
        weights would drift apart. Each rank therefore adds up its own first. All of them then add
        the same numbers, rank by rank.
        """
        ranks = self.runtime.ranks
        if ranks.count == 1:
            return lookups
        ids = torch.cat([lookup_ids for lookup_ids, _ in lookups])
        sorted_ids = ids.sort().values
        # The first copy of each id gets its sum, and its other copies get zeros.
        sums = _add_into_slots(lookups, torch.searchsorted(sorted_ids, ids), len(ids))
        gradients = sums.div_(ranks.count).to(self.runtime.dtype)
        ids_by_rank = ranks.gather_tensor(sorted_ids)
        gradients_by_rank = ranks.gather_tensor(gradients)
        return list(zip(ids_by_rank, gradients_by_rank, strict=True))


def make_torch_batch(tokens: TargetTokens, corpus: CountedCorpus, runtime: TorchRuntime) -> Batch:
    """Return the tokens as tensors on the host, ready to be copied to the device.

    Each token's gate features are those that it would have if it had not been counted itself.
    """
    inputs = tokens.inputs.astype(np.int64)
    targets = tokens.targets.astype(np.int64)
    arrays: list[Array] = [inputs, tokens.resets_history, targets]
    if corpus.trie is not None:
        window, num_sequences = inputs.shape
        features = core.compute_leave_one_out_features(corpus, tokens.positions, num_sequences)
        arrays.append(features.reshape(window, num_sequences, -1))
    return Batch(*map(runtime.pinned, arrays))


def _sum_by_id(lookups: Sequence[RowGradients], *, keeps_repeats: bool) -> RowGradients:
    """Return the ids of all the look-ups, each with the sum of all its gradients.

    If it `keeps_repeats`, every copy of an id stays, and each has the whole sum. That keeps the
    shapes fixed, whereas the number of distinct ids is known only on the device. The optimizer
    then writes the same new row once for each copy, which does no harm.
    """
    ids = torch.cat([lookup_ids for lookup_ids, _ in lookups])
    if keeps_repeats:
        slots = torch.searchsorted(ids.sort().values, ids)  # Equal ids get the same slot.
        sums = _add_into_slots(lookups, slots, len(ids))
        return ids, sums.index_select(0, slots)
    distinct_ids, slots = ids.unique(return_inverse=True)
    return distinct_ids, _add_into_slots(lookups, slots, len(distinct_ids))


def _add_into_slots(lookups: Sequence[RowGradients], slots: Tensor, num_slots: int) -> Tensor:
    """Return [num_slots, dim] sums in fp32. `slots` says where each of the gradients is added."""
    all_gradients = [gradients for _, gradients in lookups]
    dim = all_gradients[0].shape[1]
    sums = all_gradients[0].new_zeros(num_slots, dim, dtype=torch.float32)
    slots_by_lookup = slots.split([len(gradients) for gradients in all_gradients])
    for lookup_slots, gradients in zip(slots_by_lookup, all_gradients, strict=True):
        sums.index_add_(0, lookup_slots, gradients.float())
    return sums

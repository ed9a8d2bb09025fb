"""One step of training, in plain torch, on any device. With NCE, nothing in it is O(V)."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from nce_lm.config.schema import Config
from nce_lm.corpus.batches import Tokens
from nce_lm.models.language_model import LanguageModel
from nce_lm.models.network import State
from nce_lm.noise import NOISES
from nce_lm.objectives.nce import LOSSES
from nce_lm.objectives.partition import log_partition
from nce_lm.optim.adam import Adam
from nce_lm.optim.rows import RowRmsProp, sum_by_row
from nce_lm.runtime.device import Runtime

# Merged noise is padded to a multiple of this, because oneDNN builds a kernel for each shape.
_COLUMN_MULTIPLE = 16


class Step:
    def __init__(
        self, model: LanguageModel, unigram: NDArray[np.float64], plan: Config, runtime: Runtime
    ) -> None:
        train = plan.train
        assert plan.noise.samples and train.learning_rate and train.row_learning_rate
        self.model = model
        self.runtime = runtime
        self.objective = plan.objective.name
        # Gamma cancels out of the other losses, where Adam would move it on rounding errors.
        model.gamma.requires_grad_(self.objective == "binary")
        self.noise = NOISES[plan.noise.name](unigram, plan.noise, runtime.device)
        self.samples = plan.noise.samples
        self.activation_penalty = train.activation_penalty
        self.dense = Adam(model.parameters(), train.weight_decay or 0.0)
        self.rows = RowRmsProp(model.words.weight, train.row_weight_decay or 0.0)
        self.rates = train.learning_rate, train.row_learning_rate
        # Merging repeated words saves work, but its shapes would make an accelerator wait.
        self.fixed_shapes = not runtime.is_cpu
        self.generator = runtime.generator(train.seed + 1)  # the seed itself made the weights
        self.state: State = ()

    def __call__(self, batch: Tokens, rate_factor: float) -> Tensor:
        """Learns from the batch. Returns its mean loss, still on the device."""
        loss = self.loss(batch)
        loss.backward()
        ids, gradients = sum_by_row(
            self.model.words.take_gradients(), fixed_shapes=self.fixed_shapes
        )
        self.dense.step(self.rates[0] * rate_factor)
        self.rows.step(ids, gradients, self.rates[1] * rate_factor)
        return loss.detach()

    def loss(self, batch: Tokens) -> Tensor:
        inputs, targets, starts = map(self.runtime.tensor, batch)
        with self.runtime.autocast():
            hidden, self.state = self.model(inputs.long(), starts, self.state, self.generator)
        hidden, targets = hidden.flatten(0, 1), targets.flatten().long()
        losses = self._softmax if self.objective == "softmax" else self._nce
        loss = losses(hidden, targets).mean()
        if self.activation_penalty:
            loss = loss + self.activation_penalty * hidden.float().square().mean()
        return loss

    def _nce(self, hidden: Tensor, targets: Tensor) -> Tensor:
        words, counts = self.noise.draw(self.samples, self.generator), None
        if not self.fixed_shapes:
            words, counts = _merged(words)
        products = (hidden @ self.model.words(words).to(hidden.dtype).T).float()
        return LOSSES[self.objective](
            self.model.scores(hidden, targets) - self._log_expected(targets),
            products.add_(self.model.offsets(words) - self._log_expected(words)),
            counts,
        )

    def _softmax(self, hidden: Tensor, targets: Tensor) -> Tensor:
        words = torch.arange(self.noise.size, device=hidden.device)
        log_z = log_partition(
            hidden, self.model.words(words), self.model.offsets(words), self.runtime.dtype
        )
        return log_z - self.model.scores(hidden, targets)

    def _log_expected(self, words: Tensor) -> Tensor:
        """ln(k·q(w))"""
        return self.noise.log_prob(words) + math.log(self.samples)


def _merged(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct words and their counts. The padding repeats a word, with a count of zero."""
    words, counts = draws.unique(return_counts=True)
    padding = -len(words) % _COLUMN_MULTIPLE
    return torch.cat([words, words[:1].expand(padding)]), functional.pad(
        counts, (0, padding)
    ).float()

"""The language model: a softmax over a network's scores, mixed with n-gram counts by a gate.

    hidden(h) = network(the vectors of the words in the history h)
    s(w, h)   = ln u(w) + hidden(h) · vector(w) - gamma
    p₀(w | h) = exp s(w, h) / Z(h)
    p(w | h)  = Σ_i π_i(h) · p_i(w | h)

u is the unigram distribution. An untrained network gives hidden = 0, so the softmax p₀ starts as
the unigram model, with Z = 1. gamma is one number, with which the `binary` objective can bring Z
to 1. The other components p_i come from the counts and from the history's own words, and the
weights π from the gate. In a model without counts, p is p₀.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nce_lm.base.arrays import Doubles
from nce_lm.config.schema import ModelConfig, ObjectiveConfig
from nce_lm.lm.nn.architectures import DEFAULT_GATE_DIM, INITIAL_VECTOR_BOUND, GateShape
from nce_lm.lm.nn.gate import Gate, GatedPrediction
from nce_lm.lm.nn.networks import NETWORKS, NetworkState
from nce_lm.nce.softmax import SoftmaxOutput
from nce_lm.storage.tensors import MISMATCH, Arrays


class Batch(NamedTuple):
    """Several sequences side by side, each with `window` consecutive tokens.

    Lines are packed into a sequence one after another, and `starts_history` marks where each
    begins. If `scored_indices` is given, `targets` and `gate_features` have one row for each of
    those indices.
    """

    inputs: Tensor  # [window, sequences]: word ids
    starts_history: Tensor  # [window, sequences]: true where a new history begins
    targets: Tensor  # [window, sequences]: the word that follows each input
    gate_features: Tensor | None = None  # each target's `gate_features`, if the model has counts
    scored_indices: Tensor | None = (
        None  # indices in the flattened window, if only those are to be scored
    )

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on the device, with its ids as int64."""
        moved = Batch._make(
            None if tensor is None else tensor.to(device, non_blocking=True) for tensor in self
        )
        return moved._replace(inputs=moved.inputs.long(), targets=moved.targets.long())


class Prediction(NamedTuple):
    """The model's output for the targets of a batch."""

    hidden: Tensor  # [*targets.shape, dim]
    state: NetworkState  # the network's, to be passed in with the next window
    softmax: SoftmaxOutput
    gated: GatedPrediction | None  # None if the model has no counts

    @property
    def log_probs(self) -> Tensor:
        """ln p(y | h) under the whole model."""
        if self.gated is None:
            return self.softmax.log_probs
        return self.gated.log_probs


class TorchModel(nn.Module):
    """The tables of word vectors, the network and the gate.

    The names of the attributes are the names of the weights in stored models.
    """

    log_unigram: Tensor

    def __init__(self, config: ModelConfig, unigram: Doubles, seed: int | None) -> None:
        """Make a new model. With no seed, the tables are left uninitialised for `load_weights`."""
        super().__init__()
        assert config.dim
        with torch.random.fork_rng(devices=[]):  # leaves the caller's random state as it was
            torch.default_generator.manual_seed(seed or 0)
            self.words = SparseEmbedding(len(unigram), config.dim)
            self.untied_words = None if config.tied else SparseEmbedding(len(unigram), config.dim)
            self.network = NETWORKS[config.arch](config)
            gate_dim = config.gate_dim or DEFAULT_GATE_DIM
            self.gate = Gate(config.dim, GateShape.of(config), gate_dim) if config.ngrams else None
            if seed is not None:
                for table in self.tables:
                    table.weight.uniform_(-INITIAL_VECTOR_BOUND, INITIAL_VECTOR_BOUND)
        self.gamma = nn.Parameter(torch.zeros(()))
        self.register_buffer("log_unigram", torch.from_numpy(np.log(unigram)).float())

    def forward(
        self,
        batch: Batch,
        normalise: Callable[[Tensor, Tensor], SoftmaxOutput],
        state: NetworkState = (),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> Prediction:
        """Predict the batch's targets.

        `normalise` takes the hidden vectors and the targets, and returns the softmax's output. In
        training it applies the objective, and otherwise it is a `Normaliser`. The other arguments
        are those of `run_network`.
        """
        hidden, state = self.run_network(
            batch.inputs, batch.starts_history, state, dtype, generator
        )
        if batch.scored_indices is not None:
            hidden = hidden.flatten(0, 1).index_select(0, batch.scored_indices)
        softmax = normalise(hidden, batch.targets)
        if self.gate is None:
            return Prediction(hidden, state, softmax, None)
        assert batch.gate_features is not None
        # These log-probabilities are detached, so the gate's loss does not reach the word scores.
        gated = self.gate.mix(hidden, batch.gate_features, softmax.log_probs)
        return Prediction(hidden, state, softmax, gated)

    def run_network(
        self,
        inputs: Tensor,
        starts: Tensor,
        state: NetworkState = (),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, NetworkState]:
        """Return the hidden vector after each of [window, sequences] words, and the next state.

        `dtype` is the precision of the matrix products, and `generator` drives the dropout.
        """
        precision: AbstractContextManager[Any] = nullcontext()
        if dtype != torch.float32:
            # Inside a caller's own autocast, a cache would keep the first step's weights for ever.
            precision = torch.autocast(inputs.device.type, dtype, cache_enabled=False)
        with precision:
            hidden, state = self.network(self.words(inputs), starts, state, generator)
        return hidden, state

    def lookup(self, words: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the words' output vectors, and their offsets ln u(w) - gamma.

        With no words, return those of the whole vocabulary. Those vectors take no gradient.
        """
        output_table = self.tables[-1]
        if words is None:
            return output_table.weight, self.log_unigram - self.gamma
        return output_table(words), self.log_unigram[words] - self.gamma

    @property
    def tables(self) -> list["SparseEmbedding"]:
        """The input table and then the output table, or just one table if the two are tied."""
        if self.untied_words is None:
            return [self.words]
        return [self.words, self.untied_words]

    def load_weights(self, weights: Arrays) -> None:
        """Copy in stored weights. Raise ValueError if their names or shapes do not fit."""
        try:
            self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        except RuntimeError:
            raise ValueError(MISMATCH) from None

    def configure_gamma(self, objective: ObjectiveConfig) -> None:
        """Make gamma trainable if the objective learns it, and set it if the objective fixes it."""
        self.gamma.requires_grad_(objective.learns_gamma)
        if objective.gamma is not None:
            self.gamma.fill_(objective.gamma)

    def count_parameters(self) -> int:
        """Return the number of weights, including the tables, which torch takes for buffers."""
        weights = [*self.parameters(), *(table.weight for table in self.tables)]
        return sum(weight.numel() for weight in weights)


class SparseEmbedding(nn.Module):
    """A vector for each word, like `nn.Embedding`, but no gradient of the whole table ever exists.

    Autograd sees only copies of the rows that were looked up. In training the table remembers those
    copies, and `take_gradients` hands their gradients to the optimizer. torch's own sparse
    gradients would turn dense when the table is tied.
    """

    weight: Tensor

    def __init__(self, num_words: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(num_words, dim))
        self._lookups: list[tuple[Tensor, Tensor]] = []  # the ids and the rows of each

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.weight.index_select(0, ids.flatten())
        if self.training and torch.is_grad_enabled():
            self._lookups.append((ids.flatten(), rows.requires_grad_()))
        return rows.view(*ids.shape, -1)

    def take_gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Return the ids and the gradients of each lookup since the last call. Ids may repeat."""
        gradients = [(ids, rows.grad) for ids, rows in self._lookups if rows.grad is not None]
        self._lookups = []
        return gradients

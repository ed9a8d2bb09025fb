"""The weights that the core's learner starts from, made without torch.

They have the same names, shapes and distributions as those of a new `TorchModel`.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Floats, aligned_zeros
from nce_lm.config.schema import ModelConfig
from nce_lm.lm.nn.architectures import (
    DEFAULT_GATE_DIM,
    INITIAL_SOFTMAX_LOGIT,
    INITIAL_VECTOR_BOUND,
    GateShape,
    initial_lstm_bias,
)
from nce_lm.storage.tensors import Arrays


class InitialWeights(NamedTuple):
    """A model's weights, grouped by what updates them."""

    dense: Arrays  # AdamW's, in the order of `ParameterId` in `core/lm/training_setup.h`.
    tables: Arrays  # RMSProp's: the input table, and then the output table unless they are tied.
    fixed: Arrays  # No step changes these.


def initial_weights(config: ModelConfig, unigram: Doubles, seed: int) -> InitialWeights:
    """Return the weights of an untrained one-layer LSTM, with a gate if the model has counts."""
    dim = config.dim
    assert dim
    random = np.random.default_rng(seed)
    # The LSTM stacks its four gates. The projection reads the LSTM's input and its output.
    dense = {
        "gamma": _zeros(),
        "network.layers.0.input_weight": _uniform(random, 4 * dim, dim),
        "network.layers.0.hidden_weight": _uniform(random, 4 * dim, dim),
        "network.layers.0.bias": initial_lstm_bias(dim),
        "network.projection.weight": _zeros(dim, 2 * dim),
        "network.projection.bias": _zeros(dim),
    }
    fixed = {"log_unigram": np.log(unigram).astype(np.float32)}

    if config.ngrams:
        gate_dim = config.gate_dim or DEFAULT_GATE_DIM
        shape = GateShape.of(config)
        num_features = shape.num_inputs
        num_components = shape.num_components
        output_bias = _zeros(num_components)
        output_bias[0] = INITIAL_SOFTMAX_LOGIT
        dense |= {
            "gate.of_counts.weight": _uniform(random, gate_dim, num_features),
            "gate.of_counts.bias": _uniform(random, 1, gate_dim, bound=num_features**-0.5)[0],
            "gate.of_hidden.weight": _uniform(random, gate_dim, dim),
            "gate.output.weight": _zeros(num_components, gate_dim),
            "gate.output.bias": output_bias,
        }
        fixed["gate.sharpness"] = np.ones((), np.float32)
        fixed["gate.corrections"] = _zeros(config.ngrams, num_components)

    tables = {"words.weight": _uniform(random, len(unigram), dim, INITIAL_VECTOR_BOUND)}
    if not config.tied:
        tables["untied_words.weight"] = _uniform(random, len(unigram), dim, INITIAL_VECTOR_BOUND)
    return InitialWeights(dense, tables, fixed)


def _uniform(
    random: np.random.Generator, rows: int, columns: int, bound: float | None = None
) -> Floats:
    """Return a matrix of numbers within ±bound. As in torch, the default is 1 / √columns."""
    if bound is None:
        bound = columns**-0.5
    matrix = random.random(dtype=np.float32, out=aligned_zeros(rows, columns))
    matrix -= 0.5
    matrix *= 2 * bound
    return matrix


def _zeros(*shape: int) -> Floats:
    return np.zeros(shape, np.float32)

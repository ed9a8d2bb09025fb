"""The sizes of each network, and the values that a new model starts with.

They are kept apart from the networks because two users need them without torch: the C++ trainer,
and the *plan* (`lm/training/plan.py`), which chooses the settings that a user leaves open.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.config.schema import ModelConfig

# Word vectors start uniform within ± this, which gives them a standard deviation of 0.05.
INITIAL_VECTOR_BOUND = 0.05 * 3**0.5
# The gate's hidden units.
DEFAULT_GATE_DIM = 32
# The gate's initial logit for the softmax. The other components start at 0, so the softmax begins
# with about half of the weight.
INITIAL_SOFTMAX_LOGIT = 1.5
# The logit of a component that has no words: low enough that its gate weight is exactly zero.
MASKED_LOGIT = -1e4

# In tokens. It did better than 8 and than 200 on `japanese`.
_LONGEST_INITIAL_MEMORY = 30


class Architecture(NamedTuple):
    """What the plan needs to know of an architecture. Sizes count matrices of [dim, dim]."""

    matrices_per_layer: int = 0
    matrices_per_span_word: int = 0
    other_matrices: int = 0
    default_layers: int = 1  # if the user does not say
    default_span: int | None = None  # likewise, or None if the network has no span
    learning_rate_factor: float = 1.0  # scales the plan's rate, which is tuned for the LSTM


ARCHITECTURES = {
    "lstm": Architecture(matrices_per_layer=8, other_matrices=2),
    "gru": Architecture(matrices_per_layer=6, other_matrices=2),
    "transformer": Architecture(
        matrices_per_layer=8,
        other_matrices=1,
        default_layers=2,
        default_span=64,
        learning_rate_factor=0.5,
    ),
    "log-bilinear": Architecture(matrices_per_span_word=1, default_span=5),
}


def initial_lstm_bias(dim: int) -> Floats:
    """Return the [4 · dim] biases with which an LSTM's cells start as moving averages.

    With biases of zero, every cell would forget half of its value at each step, and a short run
    hardly learns to keep more. So the forget gates get biases from 0 to ln T, and the input gates
    their negatives, as in Tallec and Ollivier's chrono initialisation. The cells then remember for
    between 2 and about T steps.

    The alternative, of adding moving averages of the inputs to the hidden vector, gains twice as
    much. But it makes repeated words cheap, which misleads a filter.
    """
    forget = np.linspace(0, np.log(_LONGEST_INITIAL_MEMORY), dim)
    candidate_and_output = np.zeros(2 * dim)
    return np.concatenate([-forget, forget, candidate_and_output]).astype(np.float32)


class GateShape(NamedTuple):
    """The sizes of a gate's inputs and outputs. `gate.py` says what they are."""

    num_contexts: int
    has_cache: bool

    @classmethod
    def of(cls, config: ModelConfig) -> "GateShape":
        """Return the shape for a model that has counts."""
        assert config.ngrams
        return cls(config.ngrams - 1, config.has_cache)

    @property
    def num_inputs(self) -> int:
        """Each context gives three, and so does the cache."""
        return 3 * self.num_contexts + (3 if self.has_cache else 0)

    @property
    def num_components(self) -> int:
        """The softmax is the first. Each context gives two more, and then the cache does."""
        return 1 + 2 * self.num_contexts + (2 if self.has_cache else 0)

    @property
    def feature_widths(self) -> list[int]:
        """The widths of the three sections of a token's row of features."""
        return [self.num_inputs, self.num_components, self.num_components - 1]


def count_network_weights(config: ModelConfig) -> int:
    """Return the number of weights in the network's matrices, without the tables and the gate."""
    assert config.dim and config.layers
    shape = ARCHITECTURES[config.arch]
    num_matrices = (
        shape.matrices_per_layer * config.layers
        + shape.matrices_per_span_word * (config.span or 0)
        + shape.other_matrices
    )
    return num_matrices * config.dim**2

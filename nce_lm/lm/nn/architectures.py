"""The sizes of each network, and the values that a new model starts with.

They are kept apart from the networks because two users need them without torch: the C++ trainer,
and the *plan* (`lm/training/plan.py`), which chooses the settings that a user leaves open.
"""

from typing import NamedTuple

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

"""The sizes of each network, and how a model starts. The plan and the core need no torch."""

from typing import NamedTuple

from nce_lm.config.schema import ModelConfig

INITIAL_BOUND = 0.05 * 3**0.5  # of the numbers in a word's vector
GATE_WIDTH = 32
FIRST_PREFERENCE = 1.5  # of the gate for the softmax, whose share starts at about a half
# The logit of a component that has no words: low enough that its gate weight is exactly zero.
MASKED_LOGIT = -1e4


class Shape(NamedTuple):
    squares: tuple[
        int, int, int
    ]  # its weights in units of dim²: for each layer, word back, and once
    layers: int = 1
    span: int | None = None
    learning_rate: float = 1.0  # a factor on the plan's, which suits the LSTM


SHAPES = {
    "lstm": Shape((8, 0, 2)),
    "gru": Shape((6, 0, 2)),
    "transformer": Shape((8, 0, 1), layers=2, span=64, learning_rate=0.5),
    "log-bilinear": Shape((0, 1, 0), span=5),
}


def network_weights(config: ModelConfig) -> int:
    """In its matrices."""
    assert config.dim and config.layers
    per_layer, per_word, once = SHAPES[config.arch].squares
    return (per_layer * config.layers + per_word * (config.span or 0) + once) * config.dim**2

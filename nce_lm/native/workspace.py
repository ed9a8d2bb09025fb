"""What Python and the compiled trainer agree on: its two records, and the room that it works in.

Each thread learns from a *share* of the batch's sequences. Its tokens are numbered step by step.
Each vector that it looks up is an *entry*: first the inputs, then the noise, then other targets.
"""

from ctypes import Structure, c_double, c_float, c_int64
from typing import Any

from nce_lm.native.layout import GATE_WIDTH, LANES, padded

LEARN, UPDATE = range(2)  # the tasks
OBJECTIVES = "ranking", "binary", "sampled-softmax"
RANKING, BINARY, SAMPLED_SOFTMAX = range(3)
BLOCK = 96  # tokens that go through the output layer and the gate together
FEATURES = 2 * LANES  # at most, of the gate
LOOKED_UP = 256  # tokens at once


def _of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _of(c_int64, "cell stride")


class Dense(Structure):
    """A parameter with Adam's state, and two padded copies to multiply by. A vector is one row."""

    _fields_ = [
        *_of(c_int64, "weight mean square rows columns decays"),
        *_of(Matrix, "plain flipped"),
    ]


class Table(Structure):
    _fields_ = _of(c_int64, "vectors state")


class Learning(Structure):
    """The model, its settings and this step's batch. All threads share it."""

    _fields_ = [
        *_of(Dense, "input_weight hidden_weight bias projection projection_bias gamma"),
        *_of(Dense, "of_counts inner_bias of_hidden gate_output gate_bias"),
        *_of(Table, "input_table output_table"),
        *_of(c_int64, "dim end_id log_unigram log_q zeros last_outputs last_cells"),
        *_of(c_int64, "copies copies_size"),  # where all the plain copies lie
        *_of(c_int64, "order levels floors corpus"),
        *_of(c_int64, "stretch counted"),  # so many places of each stretch were, or all if 0
        *_of(c_int64, "window sequences inputs starts targets places noise samples seed"),
        *_of(c_int64, "shares distance slot_count"),  # the shares' rooms lie that far apart
        *_of(c_int64, "objective"),
        *_of(c_double, "noise_ratio log_z_penalty activation_penalty least_reliance"),
        *_of(c_float, "input_dropout dropout"),
        *_of(c_float, "mean_rate square_rate shrinking dense_rate dense_epsilon"),
        *_of(c_float, "row_memory row_rate row_epsilon decay_due"),
    ]


class Share(Structure):
    _fields_ = [
        *_of(c_int64, "index first sequences"),
        *_of(c_int64, "input_entries columns"),  # the noise has so many distinct words
        ("loss", c_double),
        *_of(c_int64, "dense_gradients entries keys slots inputs targets offsets shifts counts"),
        *_of(c_int64, "text readers found searches summed_keys sums"),
        *_of(Matrix, "vectors products gates outputs cells dropped hidden flipped_noise scores"),
        *_of(Matrix, "features presences chances inner logits"),
        *_of(Matrix, "d_vectors d_products d_outputs d_cells d_hidden d_inner"),
    ]


def stride_of(columns: int) -> int:
    """An odd number of vectors, or a column's numbers would crowd into a few of a cache's sets."""
    return padded(columns) | LANES


def room_of(learning: Learning, sequences: int) -> dict[str, int | tuple[int, int]]:
    """For a share of so many: each list's length in cells, and each matrix's shape."""
    dim, tokens, order = learning.dim, learning.window * sequences, learning.order
    entries = 2 * tokens + learning.samples + LANES
    shapes: dict[str, int | tuple[int, int]] = {
        "dense_gradients": learning.copies_size,
        "entries": 1,
        "slots": learning.slot_count,
        "keys offsets shifts counts": entries,
        "inputs targets": tokens,
        "text readers": 1 + tokens * (order + 1),
        "found": 16 * (LOOKED_UP + 1) * order,
        "searches": 16 * LOOKED_UP,
        "summed_keys": entries * learning.shares,
        "sums": 2 * entries * learning.shares,
        "vectors d_vectors": (entries, dim),
        "products d_products": (tokens, 5 * dim),  # with the input weights and the projection
        "gates": (tokens, 4 * dim),
        "outputs cells d_outputs": (tokens + sequences, dim),
        "d_cells": (sequences, dim),
        "dropped hidden d_hidden": (BLOCK, dim),
        "flipped_noise": (dim, learning.samples),
        "scores": (BLOCK, learning.samples),
        "features": (tokens, FEATURES),
        "presences chances": (tokens, LANES),
        "inner d_inner": (BLOCK, GATE_WIDTH),
        "logits": (BLOCK, LANES),
    }
    return {name: shape for names, shape in shapes.items() for name in names.split()}

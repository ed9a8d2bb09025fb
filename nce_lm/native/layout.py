"""What Python and the machine code agree on: the two records that every call is given.

A *cell* is an address divided by four, so that adding n to it moves on by n floats. A matrix that
is multiplied from the right is stored in *panels*: its first 64 columns, row by row, then the next.
"""

from ctypes import Structure, c_double, c_float, c_int64
from typing import Any

import numpy as np
from numpy.typing import NDArray

LANES = 16  # floats in a vector, which a processor may take in several parts
PANEL = 64
CHUNK = 256  # tokens that go through the stages together
GATE_WIDTH = 32
HASH_FACTORS = 0x45D9F3B, 0x2C1B3C6D, 0x297A2D39  # odd, with their bits well mixed
PADDING = bytes(16)  # after any text, since it is read that many bytes at a time

INDEX, NUMBER, PREPARE, SCORE, SCORE_TEXT, STEP = range(6)  # the tasks
EXACT, SHORTLIST, LEARNT, MEAN = range(4)
# A table of vectors is a row of these for each stretch of words that has one precision.
FIRST, BITS, CODES, ROW_BYTES, SCALES, CENTRE, TIER_FIELDS = range(7)


def _whole(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class Weights(Structure):
    """A model and a way to normalise it. It is only read, so threads share it."""

    _fields_ = [
        *_whole("size end_id unk_id"),
        *_whole("spellings spellings_length slots slot_count"),  # vocabulary.tsv and its index
        *_whole("respellings respelling_count"),  # the ids of more spellings, which follow those
        *_whole("spells byte_rows byte_log_probs"),  # a `Spelling`, and whether it is paid for
        *_whole("dim width"),  # the width is the dimension in whole vectors
        *_whole("input_table output_table log_unigram"),
        *_whole("layers span"),  # an LSTM has the first, and a log-bilinear network the second
        *_whole("inputs inputs_start recurrent recurrent_start projection projection_start"),
        *_whole("prepared prepared_count"),  # the commonest words' products with `inputs`
        *_whole("latest"),  # how many words a step's state has, after the LSTM's memory
        *_whole("order levels gate_inner gate_output"),
        *_whole("log_z terms"),  # Z has so many: all the words, the listed ones or the head's
        *_whole("listed list_weights head"),
        ("gamma", c_float),
        ("constant", c_float),
    ]


class Job(Structure):
    """One thread's task, its results, and its room to work in."""

    _fields_ = [
        *_whole("task ids first last"),  # the tokens from `first` up to `last` are scored
        *_whole("history"),  # where theirs begins, or -1 if every line has its own
        *_whole("found"),  # what the counts say of them, if they are not to be looked up
        *_whole("log_probs log_zs reliances longest"),  # the last may be 0, if it is not wanted
        *_whole("tokens oov"),
        ("total", c_double),
        *_whole("matched"),  # the length of the longest n-gram that a step found
        *_whole("recent"),  # what the last step found, if this one goes on from it
        *_whole("done state"),  # how far the LSTM has read, and what it remembers there
        *_whole("words order starts rows vectors products sums outputs cells stack hidden"),
        *_whole("own_found searches scores normalisers peaks columns block inner logits counts"),
        *_whole("zeros"),
    ]


def padded(count: int, unit: int = LANES) -> int:
    return -(-count // unit) * unit


def cell_of(array: NDArray[Any]) -> int:
    return array.ctypes.data // 4


def aligned(count: int) -> NDArray[np.float32]:
    """Zeros that start on a cache line."""
    memory = np.zeros(count + LANES, np.float32)
    return memory[-cell_of(memory) % LANES :][:count]


def room_of(weights: Weights) -> dict[str, int]:
    """How many cells each of a job's working arrays takes."""
    rows, width, order = CHUNK + 1, weights.width, weights.order
    return {
        **dict.fromkeys(["words", "order", "starts", "scores", "normalisers", "peaks"], rows + 8),
        **dict.fromkeys(["vectors", "outputs", "cells", "stack", "hidden"], rows * width),
        "state": 2 * weights.layers * width,
        "rows": 2 * rows,
        "products": 5 * rows * width,
        "sums": 4 * rows * width,
        "own_found": 16 * (rows + 8) * order,
        "searches": 16 * (rows + 8),
        "columns": CHUNK * (width + 1 + 3 * order),
        "block": PANEL * (width + LANES),
        "inner": PANEL * PANEL,
        "logits": PANEL * GATE_WIDTH,
        "counts": PANEL * 4 * order,
        "zeros": PANEL,
    }

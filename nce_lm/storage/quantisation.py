"""Stores the rows of a table in 8, 4, 2 or 0 bits for each number, and restores them.

A language model's table of word vectors is sorted from the commonest word to the rarest, and is cut
into four tiers, one for each of `TIER_BITS`. A tier is three arrays:

    mean     [dim]           the mean of its rows
    scales   [rows]          a factor for each row
    codes    [rows, bytes]   a whole number from 0 to 2^bits - 1 for each column

and row = mean + scale · (code - (2^bits - 1) / 2). A tier of 0 bits has only its mean. In a file,
the arrays are named like `words.weight/4/codes`.
"""

import math

import numpy as np

from nce_lm.base.arrays import Array, Doubles, Floats
from nce_lm.storage.tensors import MISMATCH, Arrays, arrays_under, with_prefix

TIER_BITS = (8, 4, 2, 0)
# A table that is not quantised counts as a single tier with this many bits.
FLOAT_BITS = 32

# For normally distributed numbers, the distance between evenly spaced levels that gives the least
# squared error, in standard deviations. At 8 bits, the levels simply span the row.
_BEST_STEPS = {4: 0.335, 2: 0.996}


def is_word_table(name: str) -> bool:
    """Return whether a weight, or an array of one of its tiers, is a table of word vectors."""
    return "words." in name


def quantise_weights(weights: Arrays, tier_starts: list[int]) -> Arrays:
    """Return a language model's weights as an exported file stores them.

    `tier_starts` has the word ids at which the second, third and fourth tiers begin. The network's
    matrices become float16.
    """
    stored: Arrays = {}
    for name, array in weights.items():
        if is_word_table(name):
            for bits, rows in zip(TIER_BITS, np.split(array, tier_starts), strict=True):
                stored |= with_prefix(f"{name}/{bits}", quantise(rows, bits))
        elif name.startswith("network.") and array.ndim > 1:
            stored[name] = array.astype(np.float16)
        elif name != "log_unigram":  # That one is computed again from the vocabulary's counts.
            stored[name] = array
    return stored


def dequantise_weights(stored: Arrays, unigram: Doubles) -> Arrays:
    """Return a language model's weights as float32, whether they were quantised or not."""
    weights = {"log_unigram": np.log(unigram).astype(np.float32)}
    for name in _weight_names(stored):
        if name in stored:
            weights[name] = stored[name].astype(np.float32, copy=False)
        else:
            tiers = [dequantise(tier, bits) for tier, bits in table_tiers(stored, name)]
            weights[name] = np.concatenate(tiers)
    return weights


def table_tiers(stored: Arrays, table: str) -> list[tuple[Arrays, int]]:
    """Return the arrays of each tier of a table, with the tier's bits."""
    if table in stored:
        return [({"codes": stored[table]}, FLOAT_BITS)]
    return [(arrays_under(f"{table}/{bits}", stored), bits) for bits in TIER_BITS]


def check_tables(stored: Arrays, vocabulary_size: int, dim: int) -> None:
    """Raise ValueError unless every table has a vector of that width for every word."""
    for table in filter(is_word_table, _weight_names(stored)):
        num_rows = 0
        for tier, bits in table_tiers(stored, table):
            if not is_valid_tier(tier, dim, bits):
                raise ValueError(MISMATCH)
            num_rows += len(tier["codes"])
        if num_rows != vocabulary_size:
            raise ValueError(MISMATCH)


def is_valid_tier(tier: Arrays, dim: int, bits: int) -> bool:
    """Return whether the arrays fit each other, as a tier of that width and precision."""
    codes = tier["codes"]
    shapes = {name: array.shape for name, array in tier.items()}
    expected_dtype = np.float32 if bits == FLOAT_BITS else np.uint8
    return codes.dtype == expected_dtype and shapes == _tier_shapes(len(codes), dim, bits)


def bytes_per_row(dim: int, bits: int) -> int:
    """Return the size of one row's codes."""
    return math.ceil(dim * bits / 8)


def quantise(rows: Floats, bits: int, is_centred: bool = True) -> Arrays:
    """Return [rows, dim] numbers as one tier. Unless it `is_centred`, its mean is zero."""
    if is_centred:
        mean = rows.sum(0) * np.float32(1 / max(len(rows), 1))
    else:
        mean = np.zeros(rows.shape[1], rows.dtype)
    if bits == 0:
        return {"mean": mean, "codes": np.zeros((len(rows), 0), np.uint8)}
    deviations = rows - mean
    max_code = (1 << bits) - 1
    steps = np.abs(deviations).max(1, keepdims=True) * (2 / max_code)
    if bits in _BEST_STEPS:
        root_mean_squares = np.sqrt(np.square(deviations).mean(1, keepdims=True))
        steps = np.minimum(steps, _BEST_STEPS[bits] * root_mean_squares)
    codes = np.rint(deviations / np.maximum(steps, 1e-30) + max_code / 2).clip(0, max_code)
    levels = codes - max_code / 2
    # With the codes chosen, least squares gives a slightly better scale than the step.
    scales = (levels * deviations).sum(1) / np.square(levels).sum(1)
    return {"mean": mean, "codes": _pack_codes(codes.astype(np.uint8), bits), "scales": scales}


def dequantise(tier: Arrays, bits: int) -> Floats:
    """Return the [rows, dim] numbers that a tier stands for."""
    mean = tier["mean"]
    packed = tier["codes"]
    if bits == 0:
        return np.tile(mean, (len(packed), 1))
    max_code = (1 << bits) - 1
    codes = np.hstack([(packed >> shift) & max_code for shift in range(0, 8, bits)])
    levels = codes[:, : len(mean)] - np.float32(max_code / 2)
    rows: Floats = mean + tier["scales"][:, None] * levels
    return rows


def _pack_codes(codes: Array, bits: int) -> Array:
    """Pack several codes into each byte.

    A row is cut into 8 / bits equal blocks, and byte i holds column i of every block, the first
    block in its lowest bits. So the core unpacks a block with one shift and one mask.
    """
    num_blocks = 8 // bits
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % num_blocks)))
    blocks = np.split(padded, num_blocks, axis=1)
    shifted = [block << (bits * index) for index, block in enumerate(blocks)]
    packed: Array = np.bitwise_or.reduce(shifted)
    return packed


def _tier_shapes(num_rows: int, dim: int, bits: int) -> dict[str, tuple[int, ...]]:
    if bits == FLOAT_BITS:
        return {"codes": (num_rows, dim)}
    if bits == 0:
        return {"codes": (num_rows, 0), "mean": (dim,)}
    return {"codes": (num_rows, bytes_per_row(dim, bits)), "mean": (dim,), "scales": (num_rows,)}


def _weight_names(stored: Arrays) -> set[str]:
    """Return the names of the weights, counting all the arrays of a quantised table as one."""
    return {key.partition("/")[0] for key in stored}

"""The compiled trainer's weights: their products, their gradients and `nn/optimizers.py`."""

import math
from typing import Any

import numpy as np

from nce_lm.native.lanes import copy, floats, ints, load, longs, multiply_rows, spread, store, total
from nce_lm.native.layout import HASH_FACTORS, LANES
from nce_lm.ngrams.packing import prefetch_fixed
from nce_lm.workers import inlined, outlined

AHEAD = 8  # rows that are asked of the memory before they are needed


@inlined
def row(matrix: Any, index: int) -> int:
    cell: int = matrix.cell + index * matrix.stride
    return cell


@inlined
def rows(matrix: Any, first: int) -> tuple[int, int]:
    return row(matrix, first), matrix.stride


@inlined
def clear(cell: int, count: int) -> None:
    for at in range(cell, cell + count, LANES):
        store(at, spread(0))


@inlined
def add(to: int, cell: int, count: int, factor: float) -> None:
    for at in range(0, count, LANES):
        store(to + at, load(to + at) + load(cell + at) * factor)


@inlined
def dot(left: int, right: int, count: int) -> float:
    sums = spread(0)
    for at in range(0, count, LANES):
        sums += load(left + at) * load(right + at)
    result: float = total(sums)
    return result


@inlined
def ask_for(cell: int, count: int) -> None:
    for at in range(0, count, LANES):
        prefetch_fixed(4 * cell, 32, at)


@inlined
def number_of(key: int, keys: int, count: int, slots: int, slot_count: int) -> int:
    """Its place among that many keys. One that is new is put after them."""
    slot = key * HASH_FACTORS[1] >> 12 & slot_count - 1
    while ints(slots)[slot] != 0:
        number: int = ints(slots)[slot] - 1
        if ints(keys)[number] == key:
            return number
        slot = slot + 1 & slot_count - 1
    ints(slots)[slot], ints(keys)[count] = count + 1, key
    return count


@inlined
def gradient_of(learning: Any, share: Any, dense: Any) -> int:
    """It is laid out as the plain copy is."""
    cell: int = share.dense_gradients + dense.plain.cell - learning.copies
    return cell


@outlined()
def forward(dense: Any, columns: Any, x: Any, start: Any, y: Any, count: int) -> None:
    """y = start + x · weightᵀ, for so many rows. `columns` are the weight's first and how many."""
    right = rows(dense.flipped, columns[0])
    multiply_rows(y, start, (x[0], x[1], 1), right, count, columns[1], dense.rows)


@outlined()
def backward(dense: Any, columns: Any, d_y: Any, start: Any, d_x: Any, count: int) -> None:
    """The gradient of that x, plus `start`."""
    right = dense.plain.cell + columns[0], dense.plain.stride
    multiply_rows(d_x, start, (d_y[0], d_y[1], 1), right, count, dense.rows, columns[1])


@outlined()
def blame(
    learning: Any, share: Any, dense: Any, columns: Any, x: Any, d_y: Any, count: int
) -> None:
    """Adds to the gradient of that weight."""
    to = gradient_of(learning, share, dense) + columns[0], dense.plain.stride
    multiply_rows(to, to, (d_y[0], 1, d_y[1]), x, dense.rows, count, columns[1])


@outlined()
def blame_bias(learning: Any, share: Any, bias: Any, d_y: Any, count: int) -> None:
    for index in range(count):
        add(gradient_of(learning, share, bias), d_y[0] + index * d_y[1], bias.columns, 1.0)


@outlined()
def update(learning: Any, share: Any) -> None:
    """Once all shares have learnt. Each adds up and applies its own part of the gradients, in the
    shares' order, so that the result does not depend on which thread came first.
    """
    _adam(learning, share, learning.input_weight)
    _adam(learning, share, learning.hidden_weight)
    _adam(learning, share, learning.bias)
    _adam(learning, share, learning.projection)
    _adam(learning, share, learning.projection_bias)
    _adam(learning, share, learning.gamma)
    _adam(learning, share, learning.of_counts)
    _adam(learning, share, learning.inner_bias)
    _adam(learning, share, learning.of_hidden)
    _adam(learning, share, learning.gate_output)
    _adam(learning, share, learning.gate_bias)
    _rms_prop(learning, share, _sum_by_row(learning, share))


@outlined()
def _adam(learning: Any, share: Any, dense: Any) -> None:
    height, columns, shares = dense.rows, dense.columns, learning.shares
    shrinking = learning.shrinking if dense.decays else np.float32(1)
    mean_rate, square_rate = learning.mean_rate, learning.square_rate
    rate, epsilon, stride = learning.dense_rate, learning.dense_epsilon, dense.flipped.stride
    first = gradient_of(learning, share, dense) - share.index * learning.distance
    for index in range(height * share.index // shares, height * (share.index + 1) // shares):
        plain, own = row(dense.plain, index), first + index * dense.plain.stride
        copy(plain, own, columns)  # which holds the gradient meanwhile
        for other in range(1, shares):
            add(plain, own + other * learning.distance, columns, 1.0)
        weights, copies = floats(dense.weight + index * columns), floats(plain)
        means = floats(dense.mean + index * columns)
        squares = floats(dense.square + index * columns)
        for at in range(columns):
            gradient = copies[at]
            means[at] = mean = means[at] + mean_rate * (gradient - means[at])
            squares[at] = square = squares[at] + square_rate * (gradient * gradient - squares[at])
            change = rate * mean / (math.sqrt(square) + epsilon)
            weights[at] = copies[at] = weights[at] * shrinking - change
        for at in range(columns):
            floats(dense.flipped.cell + index)[at * stride] = copies[at]


@inlined
def _sum_by_row(learning: Any, share: Any) -> int:
    """A key is twice a word, plus 1 for the output table. Returns how many this share updates."""
    count, dim = 0, learning.dim
    mask = ~1 if learning.input_table.vectors == learning.output_table.vectors else ~0
    clear(share.slots, learning.slot_count)
    for other in range(learning.shares):
        away = (other - share.index) * learning.distance
        for entry in range(ints(share.entries + away)[0]):
            key = ints(share.keys + away)[entry] & mask
            if (key * HASH_FACTORS[2] & 0xFFFFFFFF) * learning.shares >> 32 != share.index:
                continue
            number = number_of(key, share.summed_keys, count, share.slots, learning.slot_count)
            if number == count:  # a word's first gradient takes in the others
                longs(share.sums)[number], count = row(share.d_vectors, entry) + away, count + 1
            else:
                add(longs(share.sums)[number], row(share.d_vectors, entry) + away, dim, 1.0)
    return count


@inlined
def _rms_prop(learning: Any, share: Any, count: int) -> None:
    dim, memory, keys = learning.dim, learning.row_memory, ints(share.summed_keys)
    for number in range(count):
        key = keys[min(number + AHEAD, count - 1)]
        table = learning.output_table if key & 1 else learning.input_table
        ask_for(table.vectors + (key >> 1) * dim, dim)
        ask_for(table.state + (key >> 1) * 3, 1)
        word, gradient = keys[number] >> 1, longs(share.sums)[number]
        table = learning.output_table if keys[number] & 1 else learning.input_table
        state, vector = floats(table.state + 3 * word), table.vectors + word * dim
        state[0] = memory * state[0] + (1 - memory) * dot(gradient, gradient, dim) / dim
        state[1] = memory * state[1] + 1 - memory
        rate = learning.row_rate / (math.sqrt(state[0] / state[1]) + learning.row_epsilon)
        shrinking, state[2] = math.exp(state[2] - learning.decay_due), learning.decay_due
        for at in range(0, dim, LANES):
            store(vector + at, load(vector + at) * shrinking - load(gradient + at) * rate)

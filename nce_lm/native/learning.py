"""The compiled trainer's entrance: an LSTM's way forward and back over a share of a batch."""

import math
from typing import Any

from nce_lm.native.contrasting import consult_counts, contrast, place_of
from nce_lm.native.lanes import (
    at_least,
    copy,
    exp,
    floats,
    if_positive,
    ints,
    load,
    longs,
    multiply_rows,
    octets,
    scattered,
    store,
)
from nce_lm.native.layout import GATE_WIDTH, LANES
from nce_lm.native.updating import (
    AHEAD,
    add,
    ask_for,
    backward,
    blame,
    blame_bias,
    clear,
    forward,
    number_of,
    row,
    rows,
    update,
)
from nce_lm.native.workspace import BLOCK, UPDATE
from nce_lm.workers import inlined, outlined


def run(learning: Any, share: Any, task: int) -> None:
    if task == UPDATE:
        update(learning, share)
        return
    tokens, share.loss = learning.window * share.sequences, 0
    clear(share.dense_gradients, learning.copies_size)
    if learning.order:
        consult_counts(learning, share)
    _list_entries(learning, share)
    _look_up(learning, share)
    _through_inputs(learning, share)
    _read(learning, share)
    for first in range(0, tokens, BLOCK):
        _predict(learning, share, first, min(tokens - first, BLOCK))
    _read_back(learning, share)
    _back_to_inputs(learning, share)


@outlined()
def _list_entries(learning: Any, share: Any) -> None:
    """A word that recurs is one entry, and goes through the input weights once. That saves a fifth
    of the work, unless dropout gives each token a vector of its own.
    """
    tokens, slots = learning.window * share.sequences, (share.slots, learning.slot_count)
    clear(*slots)
    count = 0
    for token in range(tokens):
        key = 2 * ints(learning.inputs)[place_of(learning, share, token)]
        entry = count if learning.input_dropout else number_of(key, share.keys, count, *slots)
        ints(share.inputs)[token], ints(share.keys)[entry] = entry, key
        count += entry == count
    share.input_entries = count
    clear(share.counts, learning.samples)
    for draw in range(learning.samples):
        entry = number_of(2 * longs(learning.noise)[draw] + 1, share.keys, count, *slots)
        floats(share.counts)[entry - share.input_entries] += learning.noise_ratio / learning.samples
        count += entry == count
    share.columns = count - share.input_entries
    for token in range(tokens):
        key = 2 * ints(learning.targets)[place_of(learning, share, token)] + 1
        ints(share.targets)[token] = entry = number_of(key, share.keys, count, *slots)
        count += entry == count
    ints(share.entries)[0] = count


@outlined()
def _look_up(learning: Any, share: Any) -> None:
    dim, count, keys = learning.dim, ints(share.entries)[0], ints(share.keys)
    gamma, log_ratio = floats(learning.gamma.weight)[0], math.log(learning.noise_ratio)
    for entry in range(count):
        ask_for(_vector_of(learning, keys[min(entry + AHEAD, count - 1)]), dim)
        copy(row(share.vectors, entry), _vector_of(learning, keys[entry]), dim)
    for entry in range(share.input_entries, count):
        word = keys[entry] >> 1
        floats(share.offsets)[entry] = offset = floats(learning.log_unigram)[word] - gamma
        floats(share.shifts)[entry] = offset - floats(learning.log_q)[word] - log_ratio
        clear(row(share.d_vectors, entry), dim)
    for column in range(share.columns):
        vector = floats(row(share.vectors, share.input_entries + column))
        for at in range(dim):
            floats(row(share.flipped_noise, at))[column] = vector[at]


@inlined
def _vector_of(learning: Any, key: int) -> int:
    table = learning.output_table if key & 1 else learning.input_table
    cell: int = table.vectors + (key >> 1) * learning.dim
    return cell


@outlined()
def _drop(learning: Any, share: Any, x: Any, to: Any, first: int, count: int, layer: int) -> None:
    """Of so many tokens. A mask is a hash of its place in the batch, and so is never stored."""
    rate, dim = learning.dropout if layer else learning.input_dropout, learning.dim
    for index in range(count):
        place = learning.seed + (2 * place_of(learning, share, first + index) + layer) * dim
        for at in range(0, dim, LANES):
            kept = load(x[0] + index * x[1] + at) * (1 / (1 - rate))
            store(to[0] + index * to[1] + at, if_positive(scattered(place + at) - rate, kept, 0))


@outlined()
def _through_inputs(learning: Any, share: Any) -> None:
    count, first = share.input_entries, (0, learning.dim)
    vectors, products = rows(share.vectors, 0), rows(share.products, 0)
    if learning.input_dropout:
        _drop(learning, share, vectors, vectors, 0, count, 0)
    forward(learning.input_weight, first, vectors, (learning.bias.plain.cell, 0), products, count)
    bias, last = (learning.projection_bias.plain.cell, 0), _fifth(learning, products)
    forward(learning.projection, first, vectors, bias, last, count)
    clear(share.d_products.cell, count * share.d_products.stride)


@outlined()
def _back_to_inputs(learning: Any, share: Any) -> None:
    count, first = share.input_entries, (0, learning.dim)
    vectors, d_vectors = rows(share.vectors, 0), rows(share.d_vectors, 0)
    d_gates = rows(share.d_products, 0)
    d_hidden = _fifth(learning, d_gates)
    backward(learning.input_weight, first, d_gates, (learning.zeros, 0), d_vectors, count)
    backward(learning.projection, first, d_hidden, d_vectors, d_vectors, count)
    blame(learning, share, learning.input_weight, first, vectors, d_gates, count)
    blame(learning, share, learning.projection, first, vectors, d_hidden, count)
    blame_bias(learning, share, learning.bias, d_gates, count)
    blame_bias(learning, share, learning.projection_bias, d_hidden, count)
    if learning.input_dropout:
        _drop(learning, share, d_vectors, d_vectors, 0, count, 0)


@inlined
def _fifth(learning: Any, products: Any) -> tuple[int, int]:
    """The projection's columns, after those of the four gates."""
    return products[0] + 4 * learning.dim, products[1]


@inlined
def _sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(0 - x))


@inlined
def _tanh(x: Any) -> Any:
    return 2 / (1 + exp(-2 * x)) - 1


@outlined()
def _read(learning: Any, share: Any) -> None:
    """A token's row of the outputs and of the cells has the state before it."""
    dim, sequences, tokens = learning.dim, share.sequences, learning.window * share.sequences
    for index in range(sequences):
        at = (share.first + index) * dim
        copy(row(share.outputs, index), learning.last_outputs + at, dim)
        copy(row(share.cells, index), learning.last_cells + at, dim)
    for first in range(0, tokens, sequences):
        before, gates = rows(share.outputs, first), rows(share.gates, first)
        forward(learning.hidden_weight, (0, dim), before, (learning.zeros, 0), gates, sequences)
        for token in range(first, first + sequences):
            own, product = row(share.gates, token), row(share.products, ints(share.inputs)[token])
            output = row(share.outputs, token + sequences)
            cell = row(share.cells, token + sequences)
            if octets(learning.starts)[place_of(learning, share, token)]:
                clear(own, 4 * dim)  # shut gates pass no gradient either
                clear(output, dim)
                clear(cell, dim)
                continue
            for at in range(0, 2 * dim, LANES):
                store(own + at, _sigmoid(load(own + at) + load(product + at)))
            for at in range(2 * dim, 3 * dim, LANES):
                store(own + at, _tanh(load(own + at) + load(product + at)))
                store(own + dim + at, _sigmoid(load(own + dim + at) + load(product + dim + at)))
            for at in range(0, dim, LANES):
                kept = load(own + dim + at) * load(row(share.cells, token) + at)
                store(cell + at, kept + load(own + at) * load(own + 2 * dim + at))
                store(output + at, load(own + 3 * dim + at) * _tanh(load(cell + at)))
    for index in range(sequences):
        at = (share.first + index) * dim
        copy(learning.last_outputs + at, row(share.outputs, tokens + index), dim)
        copy(learning.last_cells + at, row(share.cells, tokens + index), dim)


@outlined()
def _read_back(learning: Any, share: Any) -> None:
    """The gates turn into their gradients."""
    dim, sequences, tokens = learning.dim, share.sequences, learning.window * share.sequences
    clear(share.d_cells.cell, sequences * share.d_cells.stride)
    for first in range(tokens - sequences, -1, -sequences):
        for token in range(first, first + sequences):
            gates, d_cells = row(share.gates, token), row(share.d_cells, token - first)
            for at in range(0, dim, LANES):
                own = gates + at
                taken, kept = load(own), load(own + dim)
                new, shown = load(own + 2 * dim), load(own + 3 * dim)
                cell = _tanh(load(row(share.cells, token + sequences) + at))
                d_output = load(row(share.d_outputs, token) + at) * shown
                d_cell = load(d_cells + at) + d_output * (1 - cell * cell)
                store(own, d_cell * new * taken * (1 - taken))
                store(own + dim, d_cell * load(row(share.cells, token) + at) * kept * (1 - kept))
                store(own + 2 * dim, d_cell * taken * (1 - new * new))
                store(own + 3 * dim, d_output * cell * (1 - shown))
                store(d_cells + at, d_cell * kept)
            add(row(share.d_products, ints(share.inputs)[token]), gates, 4 * dim, 1.0)
        if first:
            d_gates, earlier = rows(share.gates, first), rows(share.d_outputs, first - sequences)
            backward(learning.hidden_weight, (0, dim), d_gates, earlier, earlier, sequences)
    outputs, d_gates = rows(share.outputs, 0), rows(share.gates, 0)
    blame(learning, share, learning.hidden_weight, (0, dim), outputs, d_gates, tokens)


@outlined()
def _predict(learning: Any, share: Any, first: int, count: int) -> None:
    """From so many tokens' outputs to their losses, and back."""
    dim, columns, second = learning.dim, share.columns, (learning.dim, learning.dim)
    outputs, d_outputs = rows(share.outputs, first + share.sequences), rows(share.d_outputs, first)
    hidden, d_hidden, scores = rows(share.hidden, 0), rows(share.d_hidden, 0), rows(share.scores, 0)
    noise = rows(share.vectors, share.input_entries)
    d_noise, zeros = rows(share.d_vectors, share.input_entries), (learning.zeros, 0)
    if learning.dropout:
        _drop(learning, share, outputs, rows(share.dropped, 0), first, count, 1)
        outputs = rows(share.dropped, 0)
    for index in range(count):
        products = row(share.products, ints(share.inputs)[first + index])
        copy(row(share.hidden, index), products + 4 * dim, dim)
    forward(learning.projection, second, outputs, hidden, hidden, count)
    multiply_rows(scores, zeros, (*hidden, 1), rows(share.flipped_noise, 0), count, dim, columns)
    if learning.order:
        _into_gate(learning, share, first, count)
    for index in range(count):
        contrast(learning, share, first + index, index)
    if learning.order:
        _back_from_gate(learning, share, first, count)
    multiply_rows(d_hidden, d_hidden, (*scores, 1), noise, count, columns, dim)
    multiply_rows(d_noise, d_noise, (scores[0], 1, scores[1]), hidden, columns, count, dim)
    backward(learning.projection, second, d_hidden, zeros, d_outputs, count)
    blame(learning, share, learning.projection, second, outputs, d_hidden, count)
    for index in range(count):
        d_products = row(share.d_products, ints(share.inputs)[first + index])
        add(d_products + 4 * dim, row(share.d_hidden, index), dim, 1.0)
    if learning.dropout:
        _drop(learning, share, d_outputs, d_outputs, first, count, 1)


@inlined
def _into_gate(learning: Any, share: Any, first: int, count: int) -> None:
    inner, features = rows(share.inner, 0), rows(share.features, first)
    bias = learning.inner_bias.plain.cell, 0
    forward(learning.of_counts, (0, learning.of_counts.columns), features, bias, inner, count)
    forward(learning.of_hidden, (0, learning.dim), rows(share.hidden, 0), inner, inner, count)
    for at in range(inner[0], row(share.inner, count), LANES):
        store(at, at_least(load(at), 0))
    bias = learning.gate_bias.plain.cell, 0
    forward(learning.gate_output, (0, GATE_WIDTH), inner, bias, rows(share.logits, 0), count)


@inlined
def _back_from_gate(learning: Any, share: Any, first: int, count: int) -> None:
    inner, d_inner, d_logits = rows(share.inner, 0), rows(share.d_inner, 0), rows(share.logits, 0)
    hidden, d_hidden, whole = rows(share.hidden, 0), rows(share.d_hidden, 0), (0, learning.dim)
    blame(learning, share, learning.gate_output, (0, GATE_WIDTH), inner, d_logits, count)
    blame_bias(learning, share, learning.gate_bias, d_logits, count)
    backward(learning.gate_output, (0, GATE_WIDTH), d_logits, (learning.zeros, 0), d_inner, count)
    for at in range(0, count * inner[1], LANES):
        store(d_inner[0] + at, if_positive(load(inner[0] + at), load(d_inner[0] + at), 0))
    features, columns = rows(share.features, first), (0, learning.of_counts.columns)
    blame(learning, share, learning.of_counts, columns, features, d_inner, count)
    blame_bias(learning, share, learning.inner_bias, d_inner, count)
    blame(learning, share, learning.of_hidden, whole, hidden, d_inner, count)
    backward(learning.of_hidden, whole, d_inner, d_hidden, d_hidden, count)

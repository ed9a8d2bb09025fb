"""hidden(h) for a chunk of tokens, by the LSTM or the log-bilinear network, into `job.hidden`."""

from typing import Any

import numpy as np

from nce_lm.native.lanes import (
    copy,
    exp,
    floats,
    ints,
    load,
    longs,
    multiply,
    octets,
    spread,
    store,
)
from nce_lm.native.layout import (
    BITS,
    CENTRE,
    CHUNK,
    CODES,
    FIRST,
    LANES,
    PANEL,
    ROW_BYTES,
    SCALES,
    TIER_FIELDS,
)
from nce_lm.ngrams.packing import prefetch_fixed
from nce_lm.workers import inlined, outlined


@inlined
def word_at(weights: Any, job: Any, place: int) -> int:
    """As the model sees it. A line ends just before the text."""
    word = ints(job.ids)[place] if place >= 0 else weights.end_id
    known: int = word if word >= 0 else weights.unk_id
    return known


@inlined
def starts_history(weights: Any, job: Any, place: int) -> bool:
    starts: bool = place == job.history
    return starts if job.history >= 0 else word_at(weights, job, place - 1) == weights.end_id


@inlined
def _tier_of(table: int, word: int) -> Any:
    while word >= longs(table)[TIER_FIELDS + FIRST]:
        table += 2 * TIER_FIELDS
    return longs(table)


@inlined
def _prefetch_vector(table: int, word: int) -> None:
    tier = _tier_of(table, word)
    row = tier[CODES] + (word - tier[FIRST]) * tier[ROW_BYTES]
    prefetch_fixed(row, 8, 0)
    prefetch_fixed(row, 8, tier[ROW_BYTES] - 1)


@inlined
def _prefetch_target(weights: Any, job: Any, place: int) -> None:
    word = word_at(weights, job, place)
    _prefetch_vector(weights.output_table, word)
    prefetch_fixed(4 * weights.log_unigram, 32, word)


@inlined
def prefetch_all(weights: Any, job: Any, first: int, count: int) -> None:
    """For a few tokens, whose look-ups in the counts would leave the memory idle."""
    for place in range(first, first + count):
        _prefetch_target(weights, job, place)
        word = word_at(weights, job, place)
        if word >= weights.prepared_count:
            _prefetch_vector(weights.input_table, word)
        else:
            for at in range(5 * word * weights.width, 5 * (word + 1) * weights.width, LANES):
                prefetch_fixed(4 * weights.prepared, 32, at)


@inlined
def write_vector(weights: Any, table: int, word: int, to: int) -> None:
    """What lies between the dimension and the width is left as it is, which is zero."""
    tier = longs(table)
    if tier[BITS] == 32 and weights.dim == weights.width:
        copy(to, (tier[CODES] >> 2) + word * weights.width, weights.width)
    else:
        _unpack_vector(weights, table, word, to)


@outlined()
def _unpack_vector(weights: Any, table: int, word: int, to: int) -> None:
    tier, dim, out = _tier_of(table, word), weights.dim, floats(to)
    row, bits, size = word - tier[FIRST], tier[BITS], tier[ROW_BYTES]
    codes, centre = tier[CODES] + row * size, floats(tier[CENTRE])
    if bits == 32:
        for at in range(dim):
            out[at] = floats(codes >> 2)[at]
    elif not bits:
        for at in range(dim):
            out[at] = centre[at]
    else:
        scale, top, first = floats(tier[SCALES])[row], (1 << bits) - 1, 0
        middle, shift = np.float32(top / 2), 0
        while first < dim:
            for at in range(min(size, dim - first)):
                level = np.float32(np.int32(octets(codes)[at] >> shift & top)) - middle
                out[first + at] = centre[first + at] + scale * level
            first, shift = first + size, shift + bits


@outlined()
def prepare(weights: Any, job: Any) -> None:
    """Works out the first layer's products with the commonest words, once and for all."""
    width = weights.width
    for first in range(0, weights.prepared_count, CHUNK):
        count = min(weights.prepared_count - first, CHUNK)
        for row in range(count):
            write_vector(weights, weights.input_table, first + row, job.vectors + row * width)
        _multiply_inputs(weights, job, weights.prepared + 5 * first * width, count)


@inlined
def _multiply_inputs(weights: Any, job: Any, to: int, count: int) -> None:
    """Each row of the result has the four gates' inputs, and then a part of the hidden vector."""
    width, start = weights.width, (weights.inputs_start, 0)
    vectors = job.vectors, width
    multiply((to, 5 * width), start, vectors, weights.inputs, count, weights.dim, 5 * width)


@outlined()
def read_lstm(weights: Any, job: Any, first: int, count: int) -> None:
    """Goes on from `job.state`, which must be that before `first` unless a history starts there."""
    width, dim, rows = weights.width, weights.dim, longs(job.rows)
    steps, fresh = _sort_by_step(weights, job, first, count), 0
    for token in range(count):
        word = word_at(weights, job, first + token - 1)
        if word < weights.prepared_count:
            rows[token] = weights.prepared + 5 * word * width
        else:
            _prefetch_vector(weights.input_table, word)
            ints(job.words)[fresh] = word
            rows[token], fresh = job.products + 5 * fresh * width, fresh + 1
    for row in range(fresh):
        word = ints(job.words)[row]
        write_vector(weights, weights.input_table, word, job.vectors + row * width)
    _multiply_inputs(weights, job, job.products, fresh)
    stack = job.stack, width
    for layer in range(weights.layers):
        if layer:
            inputs = weights.inputs + layer * _panels(dim, 5 * width)
            products = job.products, 5 * width
            multiply(products, (weights.inputs_start, 0), stack, inputs, count, dim, 4 * width)
            for token in range(count):
                rows[token] = job.products + 5 * token * width
        _recur(weights, job, layer, steps, first, count)
        for token in range(0 if layer else count):
            copy(job.hidden + token * width, rows[token] + 4 * width, width)
        for at in range(0, count * width, LANES):
            output = load(job.outputs + width + at)
            store(job.stack + at, output + load(job.stack + at) if layer else output)
    hidden = job.hidden, width
    multiply(hidden, hidden, stack, weights.projection, count, dim, width)


@inlined
def _sort_by_step(weights: Any, job: Any, first: int, count: int) -> int:
    """Lists the tokens in `job.order` by how far into its history each is, within the chunk, so
    that all the lines can take a step together. Returns the number of steps. Step s runs from
    `job.starts[s]` to the next; step 0 has the tokens that start a history.
    """
    depths, order, starts = ints(job.words), ints(job.order), ints(job.starts)
    depth = deepest = 0
    for token in range(count):
        depth = 0 if starts_history(weights, job, first + token) else depth + 1
        depths[token], deepest = depth, max(deepest, depth)
    for step in range(deepest + 3):
        starts[step] = 0
    for token in range(count):
        starts[depths[token] + 2] += 1
    for step in range(2, deepest + 2):
        starts[step] += starts[step - 1]
    for token in range(count):
        order[starts[depths[token] + 1]] = token
        starts[depths[token] + 1] += 1
    return deepest + 1


@inlined
def _recur(weights: Any, job: Any, layer: int, steps: int, first: int, count: int) -> None:
    """One layer. Row t + 1 of `job.outputs` and of `job.cells` is that after token t."""
    width, dim, outputs, cells = weights.width, weights.dim, job.outputs, job.cells
    order, starts, rows = ints(job.order), ints(job.starts), longs(job.rows)
    state, bias = job.state + 2 * layer * width, (weights.recurrent_start + 4 * layer * width, 0)
    matrix = weights.recurrent + layer * _panels(dim, 4 * width)
    copy(outputs, state, width)
    copy(cells, state + width, width)
    for place in range(starts[1]):
        for at in range((order[place] + 1) * width, (order[place] + 2) * width, LANES):
            store(outputs + at, spread(0))
            store(cells + at, spread(0))
    for step in range(1, steps):
        start, lines = starts[step], starts[step + 1] - starts[step]
        for line in range(lines):
            token = order[start + line]
            copy(job.vectors + line * width, outputs + token * width, width)
            for at in range(0, 5 * width, LANES):
                prefetch_fixed(4 * rows[token], 32, at)
        multiply((job.sums, 4 * width), bias, (job.vectors, width), matrix, lines, dim, 4 * width)
        for line in range(lines):
            token = order[start + line]
            _prefetch_target(weights, job, first + token)  # here the wait is hidden by arithmetic
            for at in range(0, width, LANES):
                sums, inputs, old = (
                    job.sums + 4 * line * width + at,
                    rows[token] + at,
                    token * width,
                )
                # The weights are scaled so that these are e^-x for a sigmoid and e^-2x for tanh.
                enter = exp(load(sums) + load(inputs))
                forget = exp(load(sums + width) + load(inputs + width))
                new = exp(load(sums + 2 * width) + load(inputs + 2 * width))
                leave = exp(load(sums + 3 * width) + load(inputs + 3 * width))
                cell = load(cells + old + at) / (1 + forget) + (1 - new) / ((1 + enter) * (1 + new))
                store(cells + old + width + at, cell)
                store(sums, leave)
        # In a loop of its own, since one long chain of steps would leave the processor idle.
        for line in range(lines):
            row = (order[start + line] + 1) * width
            for at in range(0, width, LANES):
                squashed, leave = (
                    exp(-2 * load(cells + row + at)),
                    load(job.sums + 4 * line * width + at),
                )
                store(outputs + row + at, (1 - squashed) / ((1 + leave) * (1 + squashed)))
    copy(state, outputs + count * width, width)
    copy(state + width, cells + count * width, width)


@outlined()
def read_log_bilinear(weights: Any, job: Any, first: int, count: int) -> None:
    width, dim, reaches = weights.width, weights.dim, ints(job.words)
    hidden, start = (job.hidden, width), (weights.projection_start, 0)
    for token in range(count):
        reaches[token] = True
        _prefetch_target(weights, job, first + token)
    for back in range(weights.span):
        for token in range(count):
            place, to = first + token - back, job.vectors + token * width
            if reaches[token]:
                write_vector(weights, weights.input_table, word_at(weights, job, place - 1), to)
                reaches[token] = not starts_history(weights, job, place)
            else:
                for at in range(0, width, LANES):
                    store(to + at, spread(0))
        matrix = weights.projection + back * _panels(dim, width)
        multiply(hidden, start, (job.vectors, width), matrix, count, dim, width)
        start = hidden


@inlined
def _panels(depth: int, width: int) -> int:
    """The cells that a matrix takes."""
    return depth * (width + PANEL - 1 & -PANEL)

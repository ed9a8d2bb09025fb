"""From text to log-probabilities: the machine code's one entrance, and all after the network.

Here a lane is a token. `job.columns` has a panel for every 64 tokens, whose rows are the hidden
vector, a row of ones for the biases, and what the gate is told of the counts.
"""

from typing import Any

from nce_lm.native.lanes import (
    array,
    at_least,
    copy,
    doubles,
    exp,
    floats,
    if_positive,
    ints,
    load,
    log,
    longs,
    multiply,
    spread,
    store,
    total,
    transpose,
)
from nce_lm.native.layout import (
    CHUNK,
    GATE_WIDTH,
    INDEX,
    LANES,
    LEARNT,
    MEAN,
    NUMBER,
    PANEL,
    PREPARE,
    SCORE,
    SHORTLIST,
    STEP,
)
from nce_lm.native.reading import (
    prefetch_all,
    prepare,
    read_log_bilinear,
    read_lstm,
    starts_history,
    word_at,
    write_vector,
)
from nce_lm.native.spelling import index, number
from nce_lm.ngrams.search import (
    FIELDS,
    KINDS,
    LENGTH,
    PRUNED,
    SCRATCH_ROWS,
    TIMES,
    TOTAL,
    look_up_some,
)
from nce_lm.ngrams.trie import LEVEL_FIELDS
from nce_lm.workers import inlined, outlined

_SHUT = -1e4
_GRID = 1.5 * 2**20  # rounds to 32 binary places, so that sums are the same in any order
# The rows of `job.counts`, each for every length of context.
_REPEATS, _KEPT, _LATER_TIMES, _PRUNED = range(4)


def run(weights: Any, job: Any, text: int, length: int) -> None:
    if job.task == INDEX:
        index(weights)
    elif job.task == PREPARE:
        prepare(weights, job)
    elif job.task == STEP:
        _step(weights, job, text >> 2, length)
    else:
        if job.task != SCORE:
            number(weights, job, text, length)
            job.first, job.last, job.done = 0, job.tokens, 0
        if job.task != NUMBER:
            _score(weights, job)


@inlined
def _step(weights: Any, job: Any, state: int, word: int) -> None:
    """Scores one word after that state, and leaves the next in `job.state`."""
    memory, latest, ids = 2 * weights.layers * weights.width, weights.latest, ints(job.ids)
    copy(job.state, state, memory)
    for at in range(latest):
        before = min(ints(state + memory)[at], weights.size - 1)
        job.recent *= before == word_at(weights, job, at + 1)
        ids[at] = before
    ids[latest], job.first, job.last, job.done = word, latest, latest + 1, latest
    _score(weights, job)
    for at in range(latest):
        ints(job.state + memory)[at] = word_at(weights, job, at + 1)


@outlined()
def _score(weights: Any, job: Any) -> None:
    job.total = 0.0
    if weights.layers:  # it catches up with the part of the history that others have scored
        origin = job.first
        while origin > job.done and not starts_history(weights, job, origin):
            origin -= 1
        for first in range(origin, job.first, CHUNK):
            read_lstm(weights, job, first, min(job.first - first, CHUNK))
    for first in range(job.first, job.last, CHUNK):
        count = min(job.last - first, CHUNK)
        if count <= PANEL:
            prefetch_all(weights, job, first, count)
        found = _found(weights, job, first, count) if weights.order else 0
        if weights.layers:
            read_lstm(weights, job, first, count)
        else:
            read_log_bilinear(weights, job, first, count)
        _score_targets(weights, job, first, count)
        _normalise(weights, job, first, count)
        for start in range(0, count, PANEL):
            _finish(weights, job, first, start, min(count - start, PANEL), found)
    job.done = job.last


@outlined()
def _found(weights: Any, job: Any, first: int, count: int) -> int:
    """The cell of what the counts say of the first token."""
    lengths = weights.order - 1
    size: int = 2 * lengths * FIELDS
    if job.found:
        given: int = job.found + (first - job.first) * size
        return given
    lead, words = 0, ints(job.words)
    if job.recent:
        for at in range(lengths * FIELDS):
            longs(job.own_found)[at] = longs(job.recent)[at]
        words[0] = word_at(weights, job, first - 1)
    else:
        while lead < lengths and word_at(weights, job, first - lead - 1) != weights.end_id:
            lead += 1
        words[0] = weights.end_id
    count += lead + 1
    for at in range(1, count):
        words[at] = word_at(weights, job, first - lead + at - 1)
    look_up_some(
        array(longs(weights.levels), (weights.order, LEVEL_FIELDS)),
        array(words, (count,)),
        weights.end_id,
        array(longs(job.own_found), (count, lengths, FIELDS)),
        array(longs(job.searches), (SCRATCH_ROWS, CHUNK + 8)),
    )
    own: int = job.own_found + (lead + 1) * size
    job.recent = own if job.task == STEP else 0
    return own


@inlined
def _panel_of(weights: Any, job: Any, token: int) -> int:
    panel: int = job.columns + (token & -PANEL) * (weights.width + 1 + 3 * weights.order)
    return panel


@inlined
def _score_targets(weights: Any, job: Any, first: int, count: int) -> None:
    """Into `job.scores`. It also lays the hidden vectors out in columns."""
    width, offsets = weights.width, floats(weights.log_unigram)
    for token in range(count):
        word = word_at(weights, job, first + token)
        write_vector(weights, weights.output_table, word, job.vectors + token * width)
        floats(job.scores)[token] = offsets[word] - weights.gamma
    for token in range(count):
        products = spread(0)
        for at in range(token * width, (token + 1) * width, LANES):
            products += load(job.hidden + at) * load(job.vectors + at)
        floats(job.scores)[token] += total(products)
    for token in range(0, count, LANES):
        columns = _panel_of(weights, job, token) + (token & PANEL - 1)
        for at in range(0, width, LANES):
            transpose(columns + at * PANEL, job.hidden + token * width + at, width)
        store(columns + width * PANEL, spread(1))


@outlined()
def _normalise(weights: Any, job: Any, first: int, count: int) -> None:
    """ln Z into `job.normalisers`. Meanwhile they hold sums, scaled down by e^`job.peaks`."""
    sums, peaks, way = job.normalisers, job.peaks, weights.log_z
    for token in range(0, count, LANES):
        store(sums + token, spread(0))
        store(peaks + token, load(job.scores + token))
    # The rare words come first, or rounding would lose them.
    for start in range(weights.terms - 1 & -PANEL, -1, -PANEL):
        terms = min(weights.terms - start, PANEL)
        block = _block_of(weights, job, start, terms)
        for token in range(0, count, PANEL):
            tokens, panel = min(count - token, PANEL), _panel_of(weights, job, token)
            _layer(job, job.inner, block, panel, terms, weights.width + 1, tokens)
            for at in range(0, tokens, LANES):
                peak = earlier = load(peaks + token + at)
                for row in range(terms):
                    peak = at_least(peak, load(job.inner + row * PANEL + at))
                added = spread(0)
                for row in range(terms):
                    added += exp(load(job.inner + row * PANEL + at) - peak)
                store(sums + token + at, load(sums + token + at) * exp(earlier - peak) + added)
                store(peaks + token + at, peak)
    for token in range(count if way == SHORTLIST else 0):
        word = word_at(weights, job, first + token)
        floats(job.inner)[token] = floats(weights.list_weights)[word]
    for token in range(0, count, LANES):
        peak, summed = load(peaks + token), load(sums + token)
        target = exp(load(job.scores + token) - peak)
        if way == SHORTLIST:  # a listed target is there with its weight, and should be just once
            summed = target + at_least(summed - load(job.inner + token) * target, 0)
        elif way == LEARNT:
            summed = at_least(summed, target)
        store(sums + token, spread(weights.constant) if way == MEAN else peak + log(summed))


@inlined
def _block_of(weights: Any, job: Any, start: int, terms: int) -> tuple[int, int]:
    """Those terms of Z as the rows of a matrix: each a vector, and then an offset."""
    width = weights.width
    if weights.log_z == LEARNT:
        return weights.head + start * (width + 1), width + 1
    for row in range(terms):
        word, offset, to = start + row, -weights.gamma, job.block + row * (width + LANES)
        if weights.log_z == SHORTLIST:
            word = ints(weights.listed)[word]
            offset += floats(weights.listed)[weights.terms + start + row]  # ln of its weight
        write_vector(weights, weights.output_table, word, to)
        floats(to)[width] = offset + floats(weights.log_unigram)[word]
    return job.block, width + LANES


@outlined()
def _finish(weights: Any, job: Any, first: int, start: int, count: int, found: int) -> None:
    """The answers for one panel of the chunk."""
    scores, log_zs, reliances = job.scores + start, job.normalisers + start, job.peaks + start
    for at in range(0, count, LANES):
        store(scores + at, load(scores + at) - load(log_zs + at))
        store(reliances + at, spread(1))
    if weights.order:
        cells = found + 2 * start * (weights.order - 1) * FIELDS
        _note_counts(weights, job, cells, count, first + start - job.first)
        _gate(weights, job, _panel_of(weights, job, start), count)
        _mix(weights, job, scores, reliances, count)
    place, summed = first + start - job.first, job.total
    for token in range(count):
        at, spelling = first + start + token, 0.0
        if weights.spells and ints(job.ids)[at] < 0:
            spelling = floats(job.ids)[at]
        log_prob = floats(scores)[token] + spelling + _GRID - _GRID
        doubles(job.log_probs)[place + token] = log_prob
        floats(job.log_zs)[place + token] = floats(log_zs)[token]
        floats(job.reliances)[place + token] = floats(reliances)[token]
        summed += log_prob
    job.total = summed


@inlined
def _note_counts(weights: Any, job: Any, found: int, count: int, place: int) -> None:
    lengths, counts = weights.order - 1, floats(job.counts)
    row = lengths * PANEL
    for token in range(count):
        times = 0
        for length in range(lengths):
            cell, at = (
                longs(found + 2 * (token * lengths + length) * FIELDS),
                length * PANEL + token,
            )
            times = cell[TIMES]
            counts[_REPEATS * row + at] = cell[TOTAL] - cell[KINDS]
            counts[_KEPT * row + at], counts[_PRUNED * row + at] = cell[KINDS], cell[PRUNED]
            counts[_LATER_TIMES * row + at] = times - 1
        if job.longest:
            ints(job.longest)[place + token] = min(times, 2)
    job.matched = 1
    for length in range(lengths):
        cell = longs(found + 2 * length * FIELDS)
        job.matched = cell[LENGTH] + 1 if cell[TIMES] else job.matched


@inlined
def _gate(weights: Any, job: Any, columns: int, count: int) -> None:
    """The logits. Below its inner units go the rows that bring in the corrections."""
    order, lengths = weights.order, weights.order - 1
    row, features = lengths * PANEL, columns + (weights.width + 1) * PANEL
    extras = job.inner + GATE_WIDTH * PANEL
    for token in range(0, count, LANES):
        matched = spread(0)
        for at in range(token, row, PANEL):
            kept = load(job.counts + _KEPT * row + at)
            kinds = kept + load(job.counts + _PRUNED * row + at)
            totals = kinds + load(job.counts + _REPEATS * row + at)
            matched += if_positive(kinds, 1, 0)
            store(features + at, 0.25 * log(1 + totals))
            store(features + row + at, 0.25 * log(1 + kinds))
            store(features + 2 * row + at, kinds / at_least(totals, 1))
            store(extras + order * PANEL + at, log(at_least(kept, 1) / at_least(kinds, 1)))
        for many in range(order):
            store(
                extras + many * PANEL + token,
                if_positive((matched - many) * (matched - many), 0, 1),
            )
    depth = weights.width + 1 + 3 * lengths
    _layer(job, job.logits, (weights.gate_inner, depth), columns, GATE_WIDTH, depth, count)
    for token in range(0, count, LANES):
        for at in range(token, GATE_WIDTH * PANEL, PANEL):
            store(job.inner + at, at_least(load(job.logits + at), 0))
    depth = GATE_WIDTH + order + lengths
    _layer(job, job.logits, (weights.gate_output, depth), job.inner, order + lengths, depth, count)


@inlined
def _mix(weights: Any, job: Any, log_probs: int, reliances: int, count: int) -> None:
    """Replaces the softmax's log-probabilities with the mixture's."""
    row, logits, counts = (weights.order - 1) * PANEL, job.logits + PANEL, job.counts
    for token in range(0, count, LANES):
        peak = own = load(job.logits + token)
        for at in range(token, 2 * row, PANEL):
            peak = at_least(peak, if_positive(load(counts + at), load(logits + at), _SHUT))
        shares, counted = exp(own - peak), spread(0)
        for at in range(token, row, PANEL):
            repeats, kept = load(counts + _REPEATS * row + at), load(counts + _KEPT * row + at)
            later = load(counts + _LATER_TIMES * row + at)
            by_count = if_positive(repeats, exp(load(logits + at) - peak), 0)
            alike = if_positive(kept, exp(load(logits + row + at) - peak), 0)
            shares += by_count + alike
            counted += by_count * at_least(later, 0) / at_least(repeats, 1)
            counted += if_positive(later + 1, alike, 0) / at_least(kept, 1)
        # In logarithms, since the softmax's part may be too small for a float.
        own += load(log_probs + token) - peak
        others = if_positive(counted, log(counted), own + _SHUT)
        larger = at_least(own, others)
        part = exp(own - larger)
        both = part + exp(others - larger)
        store(log_probs + token, larger + log(both / shares))
        store(reliances + token, part / both)


@inlined
def _layer(job: Any, out: int, matrix: Any, panel: int, rows: int, depth: int, tokens: int) -> None:
    multiply((out, PANEL), (job.zeros, 0), matrix, panel, rows, depth, tokens)

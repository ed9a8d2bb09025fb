"""The compiled trainer's losses: `nn/objectives.py`, and the gate with what the counts tell it."""

import math
from typing import Any

import numpy as np

from nce_lm.native.lanes import (
    array,
    at_least,
    exp,
    floats,
    highest,
    if_positive,
    ints,
    load,
    log,
    longs,
    spread,
    store,
    total,
)
from nce_lm.native.layout import LANES
from nce_lm.native.updating import add, clear, dot, gradient_of, row
from nce_lm.native.workspace import BINARY, LOOKED_UP, RANKING
from nce_lm.ngrams.evidence import NONE
from nce_lm.ngrams.search import (
    CONTEXT,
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

_NOTHING = -1e30
_LEAST_LOG_PROB = -60.0  # so that a mixture is never zero


@inlined
def place_of(learning: Any, share: Any, token: int) -> int:
    """In the whole batch."""
    step = token // share.sequences
    place: int = token + step * (learning.sequences - share.sequences) + share.first
    return place


@outlined()
def consult_counts(learning: Any, share: Any) -> None:
    """Fills each token's features, and its parts' presences and chances."""
    order, length = learning.order, _running_text(learning, share)
    levels = array(longs(learning.levels), (order, LEVEL_FIELDS))
    found = array(longs(share.found), (LOOKED_UP + 1, order - 1, FIELDS))
    searches = array(longs(share.searches), (SCRATCH_ROWS, LOOKED_UP))
    for start in range(0, length - 1, LOOKED_UP):
        count = min(length - 1 - start, LOOKED_UP)
        text = array(ints(share.text + start), (count + 1,))
        look_up_some(levels, text, learning.end_id, found, searches)
        for at in range(1, count + 1):
            if ints(share.readers)[start + at] != NONE:
                _weigh(learning, share, ints(share.readers)[start + at], found[at])
        for at in range((order - 1) * FIELDS):
            longs(share.found)[at] = longs(share.found)[count * (order - 1) * FIELDS + at]
    for lane in range(LANES):
        floats(share.searches)[lane] = lane < 2 * (order - 1)
    for token in range(learning.window * share.sequences):
        cell = row(share.features, token)
        features = load(cell)
        store(cell, if_positive(load(share.searches), log(1 + features) * 0.25, features))


@inlined
def _running_text(learning: Any, share: Any) -> int:
    """The sequences in turn. A token that does not follow the one before it is led in by its own
    context, which no token reads. Returns the length.
    """
    text, readers, corpus = ints(share.text), ints(share.readers), ints(learning.corpus)
    text[0], length, last = learning.end_id, 1, -1
    for sequence in range(share.sequences):
        for token in range(sequence, learning.window * share.sequences, share.sequences):
            place = first = longs(learning.places)[place_of(learning, share, token)]
            while place != last + 1 and first > place - learning.order + 1:
                first -= 1
                if first < 0 or corpus[first] == learning.end_id:
                    break
            for at in range(first, place + 1):
                text[length] = learning.end_id if at < 0 else corpus[at]
                readers[length] = token if at == place else NONE
                length += 1
            last = place
    return length


@inlined
def _weigh(learning: Any, share: Any, token: int, found: Any) -> None:
    """`Counts.without_tokens`, `evidence_of` and the first half of the gate."""
    lengths, floors = learning.order - 1, longs(learning.floors)
    place = longs(learning.places)[place_of(learning, share, token)]
    features = floats(row(share.features, token))
    presences, chances = floats(row(share.presences, token)), floats(row(share.chances, token))
    presences[0] = 1
    for level in range(lengths):
        cell = found[level]
        length, own = cell[LENGTH], cell[CONTEXT] != NONE
        if learning.stretch:
            own &= (place + 1 - length) % learning.stretch < learning.counted
        is_lost = own & (cell[TIMES] == floors[length + 1])
        times = 0 if is_lost else cell[TIMES] - (own & (cell[TIMES] > 0))
        kept, mass = cell[KINDS] - is_lost, cell[TOTAL] - cell[TIMES] + times
        occurrences = cell[TOTAL] + cell[PRUNED] - own
        pruned = 0 if occurrences < floors[length] else occurrences - mass
        kinds, seen = kept + pruned, min(times, 1)
        features[level], features[lengths + level] = mass + pruned, kinds
        features[2 * lengths + level] = _ratio(kinds, mass + pruned)
        presences[1 + level] = mass > kept
        presences[1 + lengths + level] = _ratio(kept, kinds)
        chances[1 + level] = _ratio(times - seen, mass - kept)
        chances[1 + lengths + level] = _ratio(seen, kept)


@inlined
def _ratio(part: int, whole: int) -> np.float32:
    return np.float32(part) / np.float32(max(whole, 1))


@outlined()
def contrast(learning: Any, share: Any, token: int, index: int) -> None:
    """For a token at that index in its block. Turns its noise's products and its logits into
    their gradients, and starts that of its hidden vector.
    """
    dim, tokens = learning.dim, learning.window * learning.sequences
    hidden, d_hidden = row(share.hidden, index), row(share.d_hidden, index)
    scores, entry = row(share.scores, index), ints(share.targets)[token]
    product = dot(hidden, row(share.vectors, entry), dim)
    score, target = product + floats(share.offsets)[entry], product + floats(share.shifts)[entry]
    peak, mass, softplus = _exponentials(learning, share, scores)
    column, hit = entry - share.input_entries, 0.0
    if column < share.columns:
        hit = floats(share.counts)[column] * math.exp(target - peak)
        hit = hit if learning.objective == BINARY else floats(scores)[column]
    log_z = _log_sum(score, peak, max(mass - hit, 0.0))

    # The gradient of a column is its term times a factor, and the hit's term is not in Ẑ.
    loss, of_log_z = learning.log_z_penalty * log_z * log_z, 2 * learning.log_z_penalty * log_z
    if learning.objective == BINARY:
        loss = _log_sum(0.0, -target, 1.0) + softplus
        of_hit, of_target = 1.0, -1 / (1 + math.exp(target))
    elif learning.objective == RANKING:
        whole = _log_sum(target, peak, mass)
        loss += whole - target
        of_hit, of_target = math.exp(peak - whole), math.exp(target - whole) - 1
    else:
        loss, of_log_z, of_hit, of_target = loss + log_z - score, of_log_z + 1, 0.0, -1.0
    chance = math.exp(max(score - log_z, _LEAST_LOG_PROB))
    of_others = of_hit + (of_log_z * math.exp(min(peak - log_z, 60.0)) if of_log_z else 0.0)
    weight = _through_gate(learning, share, token, index, chance) if learning.order else 1.0
    weight /= tokens
    of_target = weight * (of_target + of_log_z * chance)

    sums = spread(0)
    if column < share.columns:  # it is the target's own vector
        of_target += weight * of_hit * floats(scores)[column]
        floats(scores)[column] = 0
    for at in range(scores, scores + share.columns, LANES):
        gradients = load(at) * (weight * of_others)
        store(at, gradients)
        sums += gradients
    floats(gradient_of(learning, share, learning.gamma))[0] -= total(sums) + of_target
    add(row(share.d_vectors, entry), hidden, dim, of_target)
    clear(d_hidden, dim)
    add(d_hidden, row(share.vectors, entry), dim, of_target)
    if learning.activation_penalty:
        penalty = learning.activation_penalty / dim
        loss += penalty * dot(hidden, hidden, dim)
        add(d_hidden, hidden, dim, 2 * penalty / tokens)
    share.loss += loss / tokens


@inlined
def _exponentials(learning: Any, share: Any, scores: int) -> tuple[float, float, float]:
    """The noise's highest Δ, the sum of exp(Δ - that), and for `binary` the sum of softplus Δ.
    It leaves the terms of the first sum or, for `binary`, the sigmoids.
    """
    peaks, masses, losses = spread(_NOTHING), spread(0), spread(0)
    for at in range(0, share.columns, LANES):
        deltas = load(scores + at) + load(share.shifts + share.input_entries + at)
        deltas = if_positive(load(share.counts + at), deltas, _NOTHING)
        store(scores + at, deltas)
        peaks = at_least(deltas, peaks)
    peak = highest(peaks)
    for at in range(0, share.columns, LANES):
        deltas, counts = load(scores + at), load(share.counts + at)
        terms = counts * exp(deltas - peak)
        masses += terms
        if learning.objective == BINARY:
            small = exp(if_positive(deltas, 0 - deltas, deltas))
            losses += counts * (at_least(deltas, 0) + log(1 + small))
            terms = counts * if_positive(deltas, 1, small) / (1 + small)
        store(scores + at, terms)
    return peak, total(masses), total(losses)


@inlined
def _log_sum(first: float, second: float, factor: float) -> float:
    """ln(exp first + factor · exp second)"""
    if first > second or factor == 0:
        return first + math.log(1 + factor * math.exp(min(second - first, 0.0)))
    return second + math.log(factor + math.exp(first - second))


@inlined
def _through_gate(learning: Any, share: Any, token: int, index: int, chance: float) -> float:
    """Given the target's chance under the softmax. Returns the weight of the softmax's loss."""
    logits, chances = row(share.logits, index), row(share.chances, token)
    floats(chances)[0] = chance
    odds = exp(load(logits) - floats(logits)[0]) * load(row(share.presences, token))
    joint = odds * load(chances)
    tokens, mixture = learning.window * learning.sequences, total(joint)
    store(logits, (odds / total(odds) - joint / mixture) * (1 / tokens))
    weight: float = learning.least_reliance + (1 - learning.least_reliance) * chance / mixture
    return weight

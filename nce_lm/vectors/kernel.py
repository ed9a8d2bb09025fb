"""Skip-gram and CBOW, compiled. Threads run it side by side on the same tables, without locks.

It takes the words a block at a time. A block shares its noise, so most of the work is three small
matrix products on rows that are in the cache, and each row of the tables is fetched only once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.vectors.simd import add_scaled, dot, load, prefetch, store, zeros
from nce_lm.workers import compiled

Rows = NDArray[np.void]
Floats = NDArray[np.float32]
Ids = NDArray[np.int32]

_ONE = np.float32(1)
_MEASURED_BLOCKS = 64  # one in this many has its loss measured


class Model(NamedTuple):
    inputs: Rows
    contexts: Rows
    bag_starts: Ids
    bag_rows: Ids
    offsets: Floats
    input_rates: Floats
    context_rates: Floats
    end_id: int
    is_cbow: bool
    window: int
    ratio: int


class Scratch(NamedTuple):
    """One thread's. The first two also cover a window on each side of the block."""

    vectors: Rows
    changes: Rows
    hidden: Rows
    noise: Rows


_compiled, _inner = compiled(fastmath=True), compiled(fastmath=True, is_inner=True)


@_compiled
def subsample(
    ids: Ids, spans: NDArray[np.int64], keep: NDArray[np.uint32], end_id: int, seed: int
) -> Ids:
    """The words of those spans that are kept, each span ending a line. `keep` is out of 2³¹."""
    words = np.empty((spans[:, 1] - spans[:, 0]).sum() + len(spans), np.int32)
    count, state = 0, np.uint64(seed)
    for span in range(len(spans)):
        for place in range(spans[span, 0], spans[span, 1]):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            words[count] = ids[place]
            count += state >> np.uint64(33) < keep[ids[place]]
        words[count] = end_id
        count += 1
    return words[:count]


@_compiled
def learn(
    model: Model, scratch: Scratch, text: Ids, noise: Ids, rate: float
) -> tuple[float, float]:
    """`noise` has a row for each block. Returns the loss and the pairs of a sample of them."""
    size, draws, window = len(scratch.hidden), noise.shape[1], model.window
    # Line ends on both sides spare every later loop its checks.
    words = np.full(window + (len(noise) + 1) * size + 2 * window, model.end_id, np.int32)
    words[window : window + len(text)] = text
    margin = window if model.is_cbow else 0
    reaches, pairs = np.empty((size, 2), np.int64), np.empty(size, np.float32)
    errors = np.empty((size, draws), np.float32)
    loss = measured = 0.0
    for block in range(len(noise)):
        start, drawn = window + block * size, noise[block]
        around = words[start - margin : start + size + margin]
        _gather(model, scratch, around, drawn)
        _find_hidden(model, scratch, words, start, reaches, pairs)
        _score_noise(model, scratch, drawn, errors, words[start + size :], margin)
        measures = block % _MEASURED_BLOCKS == 0
        if measures:
            measured += pairs.sum()
            for i in range(size):
                loss += pairs[i] * model.ratio * np.logaddexp(0, errors[i]).mean()
        _weigh_noise(errors, pairs, np.float32(-rate * model.ratio / draws))
        _update_noise(model, scratch, drawn, errors, noise[min(block + 1, len(noise) - 1)])
        loss += _update_pairs(model, scratch, words, start, reaches, errors, rate, measures)
        _scatter(model, scratch, around)
    return loss, measured


@_inner
def _gather(model: Model, scratch: Scratch, words: Ids, noise: Ids) -> None:
    for i, word in enumerate(words):
        first, stop = model.bag_starts[word], model.bag_starts[word + 1]
        vector, share = zeros(model.inputs), _ONE / np.float32(stop - first)
        for entry in range(first, stop):
            vector = add_scaled(vector, share, load(model.inputs, model.bag_rows[entry]))
        store(scratch.vectors, i, vector)
        store(scratch.changes, i, zeros(model.inputs))
    for k, word in enumerate(noise):
        store(scratch.noise, k, load(model.contexts, word))


@_inner
def _find_hidden(
    model: Model,
    scratch: Scratch,
    words: Ids,
    start: int,
    reaches: NDArray[np.int64],
    pairs: Floats,
) -> None:
    """Also how far each word's window reaches within its line, and how many pairs it makes."""
    window, end_id = model.window, model.end_id
    for i in range(len(pairs)):
        left = right = 0
        if words[start + i] != end_id:
            while left < window and words[start + i - left - 1] != end_id:
                left += 1
            while right < window and words[start + i + right + 1] != end_id:
                right += 1
        reaches[i, 0], reaches[i, 1] = left, right
        total = (left * (2 * window + 1 - left) + right * (2 * window + 1 - right)) / (2 * window)
        if model.is_cbow:
            hidden = zeros(scratch.hidden)
            for offset in range(-left, right + 1):
                if offset:
                    share = _weight(offset, window) / total
                    hidden = add_scaled(hidden, share, load(scratch.vectors, window + i + offset))
            pairs[i] = total > 0
        else:
            hidden, pairs[i] = load(scratch.vectors, i), total
        store(scratch.hidden, i, hidden)


@_inner
def _score_noise(
    model: Model, scratch: Scratch, noise: Ids, scores: Floats, coming: Ids, margin: int
) -> None:
    """Meanwhile, the rows of the next block's words are fetched."""
    for i in range(len(scores)):
        word = coming[i + margin]
        for entry in range(model.bag_starts[word], model.bag_starts[word + 1]):
            prefetch(model.inputs, model.bag_rows[entry])
        prefetch(model.contexts, coming[i])
        hidden = load(scratch.hidden, i)
        for k in range(len(noise)):
            scores[i, k] = dot(hidden, load(scratch.noise, k)) + model.offsets[noise[k]]


@_inner
def _weigh_noise(scores: Floats, pairs: Floats, factor: np.float32) -> None:
    flat = scores.reshape(-1)
    for place in range(len(flat)):
        flat[place] = _sigmoid(flat[place])
    for i in range(len(scores)):
        weight = factor * pairs[i]
        for k in range(scores.shape[1]):
            scores[i, k] *= weight


@_inner
def _update_noise(model: Model, scratch: Scratch, noise: Ids, errors: Floats, coming: Ids) -> None:
    for k, word in enumerate(noise):
        prefetch(model.contexts, coming[k])
        change = zeros(model.contexts)
        for i in range(len(errors)):
            change = add_scaled(change, errors[i, k], load(scratch.hidden, i))
        row = add_scaled(load(model.contexts, word), model.context_rates[word], change)
        store(model.contexts, word, row)


@_inner
def _update_pairs(
    model: Model,
    scratch: Scratch,
    words: Ids,
    start: int,
    reaches: NDArray[np.int64],
    noise_errors: Floats,
    rate: float,
    measures: bool,
) -> float:
    """Moves the true contexts' rows, and adds up the changes to the words' vectors."""
    window, contexts, loss = model.window, model.contexts, 0.0
    targets, weights = np.empty(2 * window, np.int32), np.empty(2 * window, np.float32)
    errors = np.empty(2 * window, np.float32)
    for i in range(len(reaches)):
        left, right = reaches[i, 0], reaches[i, 1]
        if not left + right:
            continue
        if model.is_cbow:
            targets[0], weights[0], count = words[start + i], 1, 1
        else:
            count = 0
            for offset in range(-left, right + 1):
                if offset:
                    targets[count] = words[start + i + offset]
                    weights[count] = _weight(offset, window)
                    count += 1
        hidden = load(scratch.hidden, i)
        for j in range(count):
            errors[j] = dot(hidden, load(contexts, targets[j])) + model.offsets[targets[j]]
        if measures:
            for j in range(count):
                loss += weights[j] * np.logaddexp(0, -errors[j])
        for j in range(count):
            errors[j] = np.float32(rate) * weights[j] * _sigmoid(-errors[j])
        change = zeros(contexts)
        for k in range(noise_errors.shape[1]):
            change = add_scaled(change, noise_errors[i, k], load(scratch.noise, k))
        for j in range(count):
            change = add_scaled(change, errors[j], load(contexts, targets[j]))
        if model.is_cbow:  # as in word2vec, each word of the window gets the whole change
            for offset in range(-left, right + 1):
                if offset:
                    at, weight = window + i + offset, _weight(offset, window)
                    store(
                        scratch.changes, at, add_scaled(load(scratch.changes, at), weight, change)
                    )
        else:
            store(scratch.changes, i, change)
        hidden = load(scratch.hidden, i)
        for j in range(count):
            word = targets[j]
            step = errors[j] * model.context_rates[word]
            store(contexts, word, add_scaled(load(contexts, word), step, hidden))
    return loss


@_inner
def _scatter(model: Model, scratch: Scratch, words: Ids) -> None:
    """As in fastText, each row of a bag gets the whole change."""
    for i, word in enumerate(words):
        if word != model.end_id:
            change = load(scratch.changes, i)
            for entry in range(model.bag_starts[word], model.bag_starts[word + 1]):
                row = model.bag_rows[entry]
                moved = add_scaled(load(model.inputs, row), model.input_rates[row], change)
                store(model.inputs, row, moved)


@_inner
def _weight(offset: int, window: int) -> np.float32:
    """The chance that word2vec's window, whose size is random, would reach that far."""
    return np.float32(window + 1 - abs(offset)) / np.float32(window)


@_inner
def _sigmoid(x: np.float32) -> np.float32:
    """Within 1e-5, by arithmetic that can be vectorised: exp(-x) is exp(-x / 64) to the 64th."""
    y = min(max(x, np.float32(-16)), np.float32(16)) * np.float32(-1 / 64)
    power = _ONE + y * (_ONE + y * (np.float32(1 / 2) + y * np.float32(1 / 6)))
    for _ in range(6):
        power *= power
    return _ONE / (_ONE + power)

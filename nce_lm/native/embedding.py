"""Skip-gram and CBOW, compiled. `vectors/batched.py` is the same loss in torch.

It takes the words a block at a time. A block meets its neighbours in a band of one matrix, and its
noise in the rows below that. So nearly all the work is small matrix products on rows that are in
the cache. Row r of a band with the reach n is the word n places before the block's word r.
"""

from typing import Any

from nce_lm.native.blocks import BLOCK_WORDS, SAMPLE, STRIP
from nce_lm.native.lanes import (
    copy,
    doubles,
    exp,
    floats,
    if_positive,
    ints,
    load,
    log,
    longs,
    multiply_rows,
    spread,
    store,
    total,
    transpose,
)
from nce_lm.native.layout import LANES, PANEL
from nce_lm.native.updating import add, clear
from nce_lm.ngrams.packing import prefetcher
from nce_lm.workers import inlined, outlined

_MEASURED_BLOCKS = 64  # one in this many has its loss measured
_claim = prefetcher(writes=True)


def run(tables: Any, piece: Any, task: int) -> None:
    """The words have line ends before them, and two blocks and a window of them after."""
    if task == SAMPLE:
        _sample(tables, piece)
        return
    piece.loss = piece.measured = 0
    reach = 0 if tables.is_cbow else tables.window  # of the targets; the inputs have the rest
    for block in range(-(-piece.count // BLOCK_WORDS)):
        words, noise = piece.words + block * BLOCK_WORDS, piece.noise + block * tables.draws
        _weigh_neighbours(tables, piece, words)
        _gather(tables, piece, words, noise, reach)
        _find_errors(tables, piece, words, noise, reach, block % _MEASURED_BLOCKS == 0)
        _find_changes(tables, piece, words, reach)
        _scatter(tables, piece, words, noise, reach)


@outlined()
def _sample(tables: Any, piece: Any) -> None:
    """Subsamples the spans, each of which ends a line, and draws the noise of each block."""
    words, corpus, spans = ints(piece.words), ints(tables.corpus), longs(piece.spans)
    count, state = 0, piece.seed
    for span in range(piece.span_count):
        for place in range(spans[2 * span], spans[2 * span + 1]):
            state, words[count] = _following(state), corpus[place]
            count += state >> 34 & (1 << 30) - 1 < ints(tables.keep)[corpus[place]]
        words[count] = tables.end_id
        count += 1
    piece.count, words[count] = count, tables.end_id
    for draw in range(-(-count // BLOCK_WORDS) * tables.draws):
        state = _following(state)
        point = (state >> 12 & (1 << 52) - 1) * 2.0**-52 * tables.size
        word = int(point)
        is_kept = point < doubles(tables.kept_to)[word]
        ints(piece.noise)[draw] = word if is_kept else ints(tables.aliases)[word]


@inlined
def _following(state: int) -> int:
    return state * 6364136223846793005 + 1442695040888963407


@inlined
def _strip(row: int, reach: int) -> tuple[int, int, int]:
    """How many rows of a band start at that one, and the range of the words that they meet."""
    rows = min(STRIP, BLOCK_WORDS + 2 * reach - row)
    return rows, max(row - 2 * reach, 0), min(row + rows, BLOCK_WORDS)


@outlined()
def _weigh_neighbours(tables: Any, piece: Any, words: int) -> None:
    """Fills the band with the weights of the pairs within a line, and adds up each word's."""
    window, lines, line = tables.window, floats(piece.lines), 0
    for row in range(BLOCK_WORDS + 2 * window):
        is_end = ints(words - window)[row] == tables.end_id
        lines[row] = line + is_end  # so an end is in a line of its own
        line += 2 * is_end
    copy(piece.own_lines, piece.lines + window, BLOCK_WORDS)
    store(piece.own_lines + BLOCK_WORDS, spread(-1))
    clear(piece.pairs, PANEL)
    for top in range(0, BLOCK_WORDS + 2 * window, STRIP):
        rows, first, end = _strip(top, window)
        for at in range(first, end, LANES):
            pairs = load(piece.pairs + at)
            for row in range(top, top + rows):
                apart = load(piece.own_lines + at) - lines[row]
                weights = if_positive(apart * apart, 0, load(tables.band + at - row))
                store(piece.weights + row * PANEL + at, weights)
                pairs += weights
            store(piece.pairs + at, pairs)


@outlined()
def _gather(tables: Any, piece: Any, words: int, noise: int, reach: int) -> None:
    width, margin, around = tables.width, tables.window - reach, BLOCK_WORDS + 2 * reach
    vectors = piece.vectors if tables.is_cbow else piece.hidden
    for row in range(BLOCK_WORDS + 2 * margin):
        _read_word(tables, ints(words - margin)[row], vectors + row * width)
    for row in range(around + tables.draws):
        word = ints(words - reach)[row] if row < around else ints(noise)[row - around]
        copy(piece.targets + row * width, tables.contexts + word * width, width)
    if tables.is_cbow:
        _to_words(piece.hidden, (piece.zeros, 0), piece.weights, vectors, margin, width)
        pairs = floats(piece.pairs)
        for row in range(BLOCK_WORDS):
            for at in range(piece.hidden + row * width, piece.hidden + (row + 1) * width, LANES):
                store(at, load(at) / max(pairs[row], 1e-9))
            pairs[row] = pairs[row] > 0
    for row in range(0, BLOCK_WORDS, LANES):
        for at in range(0, width, LANES):
            transpose(piece.columns + at * PANEL + row, piece.hidden + row * width + at, width)


@outlined()
def _find_errors(
    tables: Any, piece: Any, words: int, noise: int, reach: int, measures: bool
) -> None:
    """Minus the rate times the loss's slope in each score. Meanwhile, the next block's targets are
    fetched.
    """
    width, around, zeros = tables.width, BLOCK_WORDS + 2 * reach, (piece.zeros, 0)
    offsets, loss = floats(tables.offsets), spread(0)
    for top in range(0, around, STRIP):
        rows, first, end = _strip(top, reach)
        out, left = (
            (piece.errors + top * PANEL + first, PANEL),
            (piece.targets + top * width, width, 1),
        )
        multiply_rows(
            out, zeros, left, (piece.columns + first, PANEL), rows, tables.dim, end - first
        )
        for row in range(top, top + rows):
            _ask_for(tables.contexts + ints(words + BLOCK_WORDS - reach)[row] * width, width)
            for at in range(first, end, LANES):
                cell = piece.errors + row * PANEL + at
                if tables.is_cbow:
                    weights = load(tables.diagonal + at - row) * load(piece.pairs + at)
                else:
                    weights = load(piece.weights + row * PANEL + at)
                odds = exp(load(cell) + offsets[ints(words - reach)[row]])
                store(cell, weights * piece.rate / (1 + odds))
                if measures:
                    loss += weights * log(1 + 1 / odds)
    out, left = (piece.errors + around * PANEL, PANEL), (piece.targets + around * width, width, 1)
    multiply_rows(out, zeros, left, (piece.columns, PANEL), tables.draws, tables.dim, BLOCK_WORDS)
    share = tables.ratio / tables.draws
    for draw in range(tables.draws):
        _ask_for(tables.contexts + ints(noise + tables.draws)[draw] * width, width)
        for at in range(0, BLOCK_WORDS, LANES):
            cell, weights = out[0] + draw * PANEL + at, load(piece.pairs + at) * share
            odds = exp(load(cell) + offsets[ints(noise)[draw]])
            store(cell, weights * -piece.rate * odds / (1 + odds))
            if measures:
                loss += weights * log(1 + odds)
    if measures:
        piece.loss += total(loss)
        for at in range(0, BLOCK_WORDS, LANES):
            piece.measured += total(load(piece.pairs + at))


@outlined()
def _find_changes(tables: Any, piece: Any, words: int, reach: int) -> None:
    """Meanwhile, the next block's inputs are fetched."""
    width, around, zeros = tables.width, BLOCK_WORDS + 2 * reach, (piece.zeros, 0)
    errors, coming = (
        piece.errors + around * PANEL,
        ints(words + BLOCK_WORDS + tables.window - reach),
    )
    noise, gradients = (piece.targets + around * width, width), (piece.gradients, width)
    for top in range(0, BLOCK_WORDS, STRIP):
        for row in range(top, top + STRIP):
            _ask_for_word(tables, coming[row])
        out, left = (piece.gradients + top * width, width), (errors + top, 1, PANEL)
        multiply_rows(out, zeros, left, noise, STRIP, tables.draws, width)
    _to_words(piece.gradients, gradients, piece.errors, piece.targets, reach, width)
    out, hidden = (piece.target_changes + around * width, width), (piece.hidden, width)
    multiply_rows(out, zeros, (errors, PANEL, 1), hidden, tables.draws, BLOCK_WORDS, width)
    _to_neighbours(piece.target_changes, zeros, piece.errors, piece.hidden, reach, width)
    if tables.is_cbow:  # as in word2vec, each word of the window gets the whole change
        _to_neighbours(piece.changes, zeros, piece.weights, piece.gradients, tables.window, width)


@outlined()
def _to_words(out: int, start: Any, band: int, rows: int, reach: int, width: int) -> None:
    """out = start + the band's transpose · rows"""
    for top in range(0, BLOCK_WORDS, STRIP):
        to, first = (out + top * width, width), (start[0] + top * start[1], start[1])
        left, right = (band + top * PANEL + top, 1, PANEL), (rows + top * width, width)
        multiply_rows(to, first, left, right, STRIP, STRIP + 2 * reach, width)


@outlined()
def _to_neighbours(out: int, zeros: Any, band: int, rows: int, reach: int, width: int) -> None:
    """out = the band · rows"""
    for top in range(0, BLOCK_WORDS + 2 * reach, STRIP):
        count, first, end = _strip(top, reach)
        left, right = (band + top * PANEL + first, PANEL, 1), (rows + first * width, width)
        multiply_rows((out + top * width, width), zeros, left, right, count, end - first, width)


@outlined()
def _scatter(tables: Any, piece: Any, words: int, noise: int, reach: int) -> None:
    width, margin, around = tables.width, tables.window - reach, BLOCK_WORDS + 2 * reach
    for row in range(around + tables.draws):
        word = ints(words - reach)[row] if row < around else ints(noise)[row - around]
        if word != tables.end_id or row >= around:
            rate, change = floats(tables.context_rates)[word], piece.target_changes + row * width
            add(tables.contexts + word * width, change, width, rate)
    changes = piece.changes if tables.is_cbow else piece.gradients
    for row in range(BLOCK_WORDS + 2 * margin):
        word = ints(words - margin)[row]
        slot, change = ints(tables.slots)[word], changes + row * width
        if slot >= 0:
            add(tables.memos + 2 * slot * width, change, width, floats(tables.memo_rates)[slot])
            add(tables.memos + (2 * slot + 1) * width, change, width, 1.0)
        elif word != tables.end_id:
            _change_bag(tables, word, change)


@inlined
def _read_word(tables: Any, word: int, to: int) -> None:
    slot, width = ints(tables.slots)[word], tables.width
    if slot < 0:
        _read_bag(tables, word, to)
        return
    memo, uses_left = tables.memos + 2 * slot * width, ints(tables.uses_left)
    if uses_left[slot] <= 0:
        uses_left[slot] = ints(tables.periods)[slot]
        _change_bag(tables, word, memo + width)
        clear(memo + width, width)
        _read_bag(tables, word, memo)
    uses_left[slot] -= 1
    copy(to, memo, width)


@outlined()
def _read_bag(tables: Any, word: int, to: int) -> None:
    first, end = ints(tables.bag_starts)[word], ints(tables.bag_starts)[word + 1]
    share = 1 / spread(end - first)
    for at in range(0, tables.width, LANES):
        sums = spread(0)
        for entry in range(first, end):
            sums += load(tables.inputs + ints(tables.bag_rows)[entry] * tables.width + at)
        store(to + at, sums * share)


@outlined()
def _change_bag(tables: Any, word: int, change: int) -> None:
    """As in fastText, each row of a bag gets the whole change."""
    for entry in range(ints(tables.bag_starts)[word], ints(tables.bag_starts)[word + 1]):
        row, width = ints(tables.bag_rows)[entry], tables.width
        add(tables.inputs + row * width, change, width, floats(tables.input_rates)[row])


@inlined
def _ask_for(cell: int, count: int) -> None:
    for at in range(cell, cell + count, LANES):
        _claim(4 * at)


@inlined
def _ask_for_word(tables: Any, word: int) -> None:
    slot, width = ints(tables.slots)[word], tables.width
    if slot >= 0:
        _ask_for(tables.memos + 2 * slot * width, 2 * width)
    if slot < 0 or ints(tables.uses_left)[slot] <= 0:
        for entry in range(ints(tables.bag_starts)[word], ints(tables.bag_starts)[word + 1]):
            _ask_for(tables.inputs + ints(tables.bag_rows)[entry] * width, width)

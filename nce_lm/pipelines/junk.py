"""The `junk` measure, which judges a line of a web page together with the lines around it.

Menus and listings come in runs, so a line's neighbours say much about it. With b for a line's bits
and n for its bytes, and with sums over the line itself (d = 0) and the 4 lines on each side:

    alone  = (b + 40) / n
    nearby = Σ 2^-|d| (b[d] + 40) / Σ 2^-|d| n[d]
    junk   = max(alone^0.3 * nearby^0.7, b / (n + 12))

Blank, skipped and repetitive lines have no neighbours, and the other lines' windows pass over
them. Lines in different files, or inside different records, are never neighbours.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Integers
from nce_lm.lm.scoring.filter_measures import LINE_BITS, are_repetitive
from nce_lm.pipelines.pipeline import ScoredBatch

# These three were chosen on English web lines that people had labelled.
_RADIUS = 4  # A line has this many neighbours on each side.
_NEARBY_WEIGHT = 0.7
# The floor b / (n + 12) is there so that good neighbours cannot vouch for gibberish.
_FLOOR_EXTRA_BYTES = 12
# A line waits no longer than this for its neighbours, which bounds the memory.
_MAX_WAITING_BATCHES = 64


class _Lines(NamedTuple):
    """What the formula needs to know of some lines. Each array has the shape [lines]."""

    bits: Doubles  # These include LINE_BITS.
    num_bytes: Integers
    record_numbers: Integers  # Under `filter --lines`, each line's record. Otherwise all 0.

    def select(self, index: Booleans | slice) -> "_Lines":
        return _Lines(self.bits[index], self.num_bytes[index], self.record_numbers[index])


class _LineBatch(NamedTuple):
    """A batch whose values have yet to be computed."""

    scored: ScoredBatch
    lines: _Lines
    is_text: Booleans  # Which lines are neither blank, skipped nor repetitive.
    text_lines: _Lines  # Those lines, which are the only ones to be or to have neighbours.


# These stand for the missing neighbours at a file's start and end. They add nothing to the sums.
_PADDING = _Lines(np.zeros(_RADIUS), np.zeros(_RADIUS, np.int64), np.zeros(_RADIUS, np.int64))


def with_junk_values(batches: Iterable[ScoredBatch]) -> Iterator[tuple[ScoredBatch, Doubles]]:
    """Yield each batch with its lines' values, as soon as its last line's neighbours have come."""
    for _, source_batches in groupby(batches, lambda scored: id(scored.batch.source)):
        lines_before = _PADDING
        for batch, lines_after in _with_lines_after(map(_prepare, source_batches)):
            window = _concatenate([lines_before, batch.text_lines, *lines_after, _PADDING])
            yield batch.scored, _compute_values(batch, window)
            # The batch's lines start at _RADIUS, so these are the last _RADIUS up to its end.
            num_text_lines = len(batch.text_lines.bits)
            lines_before = window.select(slice(num_text_lines, num_text_lines + _RADIUS))


def _prepare(scored: ScoredBatch) -> _LineBatch:
    scores = scored.scores
    if scored.batch.has_inner_lines:
        record_numbers = np.array(scored.batch.line_numbers, np.int64)
    else:
        record_numbers = np.zeros(len(scores.byte_counts), np.int64)
    lines = _Lines(scores.bits + LINE_BITS, scores.byte_counts, record_numbers)
    is_text = (scores.byte_counts > 1) & ~are_repetitive(scores)
    return _LineBatch(scored, lines, is_text, lines.select(is_text))


def _with_lines_after(batches: Iterable[_LineBatch]) -> Iterator[tuple[_LineBatch, list[_Lines]]]:
    """Yield each batch with the text lines after it: at least _RADIUS, unless the file ends."""
    waiting: deque[_LineBatch] = deque()
    for batch in batches:
        waiting.append(batch)
        while len(waiting) > _MAX_WAITING_BATCHES or _count_later_lines(waiting) >= _RADIUS:
            first = waiting.popleft()
            yield first, [later.text_lines for later in waiting]
    while waiting:
        first = waiting.popleft()
        yield first, [later.text_lines for later in waiting]


def _count_later_lines(waiting: deque[_LineBatch]) -> int:
    return sum(len(later.text_lines.bits) for later in islice(waiting, 1, None))


def _concatenate(groups: Sequence[_Lines]) -> _Lines:
    return _Lines(
        np.concatenate([group.bits for group in groups]),
        np.concatenate([group.num_bytes for group in groups]),
        np.concatenate([group.record_numbers for group in groups]),
    )


def _compute_values(batch: _LineBatch, window: _Lines) -> Doubles:
    """Return `junk` for each line. In `window`, the batch's text lines start at index _RADIUS."""
    lines = batch.lines
    values = lines.bits / lines.num_bytes
    alone = values[batch.is_text]
    nearby = _nearby_bits_per_byte(batch.text_lines, window)
    values[batch.is_text] = alone * (nearby / alone) ** _NEARBY_WEIGHT
    floor = (lines.bits - LINE_BITS) / (lines.num_bytes + _FLOOR_EXTRA_BYTES)
    return np.maximum(values, floor)


def _nearby_bits_per_byte(lines: _Lines, window: _Lines) -> Doubles:
    """Return the formula's `nearby` for lines that start at index _RADIUS of `window`."""
    num_lines = len(lines.bits)
    total_bits = np.zeros(num_lines)
    total_bytes = np.zeros(num_lines)
    for distance in range(-_RADIUS, _RADIUS + 1):
        start = _RADIUS + distance
        neighbours = window.select(slice(start, start + num_lines))
        is_same_record = neighbours.record_numbers == lines.record_numbers
        weights = np.where(is_same_record, 0.5 ** abs(distance), 0.0)
        total_bits += weights * neighbours.bits
        total_bytes += weights * neighbours.num_bytes
    return total_bits / total_bytes

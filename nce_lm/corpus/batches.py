"""Training batches: one shape, no padding, and text from all over the corpus in a seeded order.

A round's blocks are cut at line ends, their lines are shuffled if those are independent, and the
result is laid out in parallel sequences. Each batch is the next window of those sequences, so a
line may run on into the next batch.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Context
from nce_lm.corpus import order
from nce_lm.corpus.encoding import EncodedText


class Tokens(NamedTuple):
    """Arrays of one shape: [tokens], or [window, sequences] in a batch."""

    inputs: NDArray[np.int32]  # the word before each target; </s> also serves as <s>
    targets: NDArray[np.int32]
    starts: NDArray[np.bool_]  # where the history is forgotten
    places: NDArray[np.intp]  # of the targets in the text


def tokens_between(
    text: EncodedText, start: int, stop: int, end_id: int, context: Context
) -> Tokens:
    targets = np.asarray(text.ids[start:stop])
    inputs = np.insert(targets[:-1], 0, text.ids[start - 1] if start else end_id)
    places = np.arange(start, start + len(targets))
    if context == "line":
        return Tokens(inputs, targets, inputs == end_id, places)
    starts = np.zeros(len(targets), bool)
    first, last = text.documents.searchsorted([start, stop])
    starts[text.documents[first:last] - start] = True
    return Tokens(inputs, targets, starts, places)


class Position(NamedTuple):
    """Where the next batch is: that many steps into the sequences that start at that token."""

    round: int = 0
    token: int = 0
    step: int = 0


def batches(
    text: EncodedText,
    end_id: int,
    context: Context,
    window: int,
    sequences: int,
    seed: int,
    share: tuple[int, int] = (0, 1),
    position: Position = Position(),  # noqa: B008
) -> Iterator[tuple[Tokens, Position]]:
    """Endless, each with the position after it. Every token is a target once in each epoch, for
    one rank: `share` is the rank and their number.
    """
    waiting: list[Tokens] = []
    skipped = position.token
    for number in count(position.round):
        latest = _read_round(text, end_id, context, seed, number, share)
        if not latest:
            continue
        tokens = concatenate([*waiting, Tokens._make(array[skipped:] for array in latest)])
        length = len(tokens.targets) // (window * sequences) * window
        waiting, skipped = [Tokens._make(array[length * sequences :] for array in tokens)], 0
        if not length:
            continue
        columns = Tokens._make(
            np.ascontiguousarray(array[: length * sequences].reshape(sequences, length).T)
            for array in tokens
        )
        columns.starts[:1] = True
        for step in range(position.step, length, window):
            batch = Tokens._make(array[step : step + window] for array in columns)
            yield batch, position._replace(step=step + window)
        position = Position(number, len(latest.targets) - len(waiting[0].targets))


def concatenate(parts: list[Tokens]) -> Tokens:
    return Tokens._make(map(np.concatenate, zip(*parts, strict=True)))


def _read_round(
    text: EncodedText, end_id: int, context: Context, seed: int, number: int, share: tuple[int, int]
) -> Tokens | None:
    parts = []
    for span in order.blocks_of_round(len(text.ids), seed, number, share).tolist():
        start, stop = (_cut(text.ids, edge, end_id) for edge in span)
        if start < stop:
            parts.append(tokens_between(text, start, stop, end_id, context))
            parts[-1].starts[0] = True
    if not parts:
        return None
    random = np.random.default_rng([seed, number, *share])
    return _shuffle_lines(concatenate(parts), random) if context == "line" else concatenate(parts)


def _cut(ids: NDArray[np.int32], position: int, end_id: int) -> int:
    """The first start of a line within a block of `position`, or `position` if there is none."""
    if not 0 < position < len(ids):
        return min(max(position, 0), len(ids))
    return position + int(
        np.argmax(ids[position - 1 : position - 1 + order.BLOCK_TOKENS] == end_id)
    )


def _shuffle_lines(tokens: Tokens, random: np.random.Generator) -> Tokens:
    starts = np.flatnonzero(tokens.starts)
    shuffled = random.permutation(len(starts))
    lengths = np.diff(starts, append=len(tokens.starts))[shuffled]
    places = np.repeat(starts[shuffled] - (lengths.cumsum() - lengths), lengths)
    places += np.arange(len(places))
    return Tokens._make(array[places] for array in tokens)

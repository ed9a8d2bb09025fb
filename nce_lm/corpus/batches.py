"""Training batches: one shape, no padding, and text from all over the corpus in a seeded order.

The corpus is cut into blocks at line ends. A round takes blocks in a random order, shuffles their
lines if those are independent, and lays the result out in parallel sequences. Each batch is the
next window of those sequences, so a line may run on into the next batch.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Context
from nce_lm.corpus.encoding import EncodedText

BLOCK_TOKENS = 2048
ROUND_BLOCKS = 512


class Tokens(NamedTuple):
    """Arrays of one shape: [tokens], or [window, sequences] in a batch."""

    inputs: NDArray[np.int32]  # the word before each target; </s> also serves as <s>
    targets: NDArray[np.int32]
    starts: NDArray[np.bool_]  # where the history is forgotten


def tokens_between(
    text: EncodedText, start: int, stop: int, end_id: int, context: Context
) -> Tokens:
    targets = np.asarray(text.ids[start:stop])
    inputs = np.insert(targets[:-1], 0, text.ids[start - 1] if start else end_id)
    if context == "line":
        return Tokens(inputs, targets, inputs == end_id)
    starts = np.zeros(len(targets), bool)
    first, last = text.documents.searchsorted([start, stop])
    starts[text.documents[first:last] - start] = True
    return Tokens(inputs, targets, starts)


def batches(
    text: EncodedText, end_id: int, context: Context, window: int, sequences: int, seed: int
) -> Iterator[Tokens]:
    """Endless. Every token is a target once in each epoch."""
    waiting: list[Tokens] = []
    for tokens in _rounds(text, end_id, context, seed):
        tokens = concatenate([*waiting, tokens])
        length = len(tokens.targets) // (window * sequences) * window
        waiting = [Tokens._make(array[length * sequences :] for array in tokens)]
        columns = Tokens._make(
            np.ascontiguousarray(array[: length * sequences].reshape(sequences, length).T)
            for array in tokens
        )
        columns.starts[:1] = True
        for step in range(0, length, window):
            yield Tokens._make(array[step : step + window] for array in columns)


def concatenate(parts: list[Tokens]) -> Tokens:
    return Tokens._make(map(np.concatenate, zip(*parts, strict=True)))


def _rounds(text: EncodedText, end_id: int, context: Context, seed: int) -> Iterator[Tokens]:
    for epoch in count():
        random = np.random.default_rng([seed, epoch])
        shift = int(random.integers(BLOCK_TOKENS))  # so that each epoch cuts elsewhere
        blocks = -(-(len(text.ids) + shift) // BLOCK_TOKENS)
        rounds = -(-blocks // ROUND_BLOCKS)
        # Each round takes one block from each of ROUND_BLOCKS equal stretches of the corpus,
        # which needs no table of blocks, and gives a sorted corpus's parts their due shares.
        turns = random.integers(rounds, size=ROUND_BLOCKS)
        for round_ in random.permutation(rounds):
            chosen = np.arange(ROUND_BLOCKS) * rounds + (turns + round_) % rounds
            parts = []
            for block in random.permutation(chosen[chosen < blocks]).tolist():
                start, stop = (
                    _cut(text.ids, edge * BLOCK_TOKENS - shift, end_id)
                    for edge in (block, block + 1)
                )
                if start < stop:
                    parts.append(tokens_between(text, start, stop, end_id, context))
                    parts[-1].starts[0] = True
            if parts:
                tokens = concatenate(parts)
                yield _shuffle_lines(tokens, random) if context == "line" else tokens


def _cut(ids: NDArray[np.int32], position: int, end_id: int) -> int:
    """The first start of a line within a block of `position`, or `position` if there is none."""
    if not 0 < position < len(ids):
        return min(max(position, 0), len(ids))
    return position + int(np.argmax(ids[position - 1 : position - 1 + BLOCK_TOKENS] == end_id))


def _shuffle_lines(tokens: Tokens, random: np.random.Generator) -> Tokens:
    starts = np.flatnonzero(tokens.starts)
    order = random.permutation(len(starts))
    lengths = np.diff(starts, append=len(tokens.starts))[order]
    places = np.repeat(starts[order] - (lengths.cumsum() - lengths), lengths)
    places += np.arange(len(places))
    return Tokens._make(array[places] for array in tokens)

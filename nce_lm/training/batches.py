"""The order in which training takes a corpus: from all over it, seeded, and able to start anywhere.

For a language model, a round's blocks are cut at line ends, their lines are shuffled if those are
independent, and the result is laid out in parallel sequences with no padding. Each batch is the
next window of those sequences, so a line may run on into the next batch.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Ids, Integers
from nce_lm.config.schema import Context
from nce_lm.text.encoded_text import EncodedText, Tokens

BLOCK_TOKENS = 2048
ROUND_BLOCKS = 512  # for each rank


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
        tokens = _concatenate([*waiting, Tokens._make(array[skipped:] for array in latest)])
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


def _blocks_of_round(
    tokens: int, seed: int, number: int, share: tuple[int, int] = (0, 1)
) -> Integers:
    """The start and the end of each of a rank's blocks. An epoch's rounds cover the corpus once.

    A round takes one block from each of many equal stretches of the corpus, which needs no table of
    blocks, and gives a sorted corpus's parts their due shares.
    """
    rank, ranks = share
    stretches = ROUND_BLOCKS * ranks
    rounds = -(-(tokens // BLOCK_TOKENS + 2) // stretches)
    epoch, turn = divmod(number, rounds)
    random = np.random.default_rng([seed, epoch])
    shift = random.integers(BLOCK_TOKENS)  # so that each epoch cuts elsewhere
    offsets = (random.integers(rounds, size=stretches) + turn) % rounds
    starts = (np.arange(stretches) * rounds + offsets) * BLOCK_TOKENS - shift
    starts = np.random.default_rng([seed, epoch, turn + 1]).permutation(starts[starts < tokens])
    # The odd blocks go to each rank in turn.
    starts = starts[(rank + number) % ranks :: ranks]
    return np.stack([starts, starts + BLOCK_TOKENS], 1).clip(0, tokens)


class Walk:
    """For word vectors: takes the blocks' tokens in their order, any number at a time."""

    def __init__(self, tokens: int, seed: int) -> None:
        self.tokens, self.taken = tokens, 0  # `taken` may be set forward
        self._seed = seed
        self._number, self._start = 0, 0  # of the current round, and the tokens before it
        self._spans = _blocks_of_round(tokens, seed, 0)

    def take(self, count: int) -> Integers:
        """As starts and ends."""
        parts, stop = [], self.taken + count
        while True:
            lengths = np.diff(self._spans)
            ends = self._start + lengths.cumsum(0)
            wanted = (np.array([self.taken, stop]) - (ends - lengths)).clip(0, lengths)
            parts.append((self._spans[:, :1] + wanted)[wanted[:, 0] < wanted[:, 1]])
            if (end := self._start + int(lengths.sum())) >= stop:
                self.taken = stop
                return np.concatenate(parts)
            self._number, self._start = self._number + 1, end
            self._spans = _blocks_of_round(self.tokens, self._seed, self._number)


def _concatenate(parts: list[Tokens]) -> Tokens:
    return Tokens._make(map(np.concatenate, zip(*parts, strict=True)))


def _read_round(
    text: EncodedText, end_id: int, context: Context, seed: int, number: int, share: tuple[int, int]
) -> Tokens | None:
    parts = []
    for span in _blocks_of_round(len(text.ids), seed, number, share).tolist():
        start, stop = (_cut(text.ids, edge, end_id) for edge in span)
        if start < stop:
            parts.append(text.tokens(start, stop, end_id, context))
            parts[-1].starts[0] = True
    if not parts:
        return None
    random = np.random.default_rng([seed, number, *share])
    return _shuffle_lines(_concatenate(parts), random) if context == "line" else _concatenate(parts)


def _cut(ids: Ids, position: int, end_id: int) -> int:
    """The first start of a line within a block of `position`, or `position` if there is none."""
    if not 0 < position < len(ids):
        return min(max(position, 0), len(ids))
    return position + int(np.argmax(ids[position - 1 : position - 1 + BLOCK_TOKENS] == end_id))


def _shuffle_lines(tokens: Tokens, random: np.random.Generator) -> Tokens:
    starts = np.flatnonzero(tokens.starts)
    shuffled = random.permutation(len(starts))
    lengths = np.diff(starts, append=len(tokens.starts))[shuffled]
    places = np.repeat(starts[shuffled] - (lengths.cumsum() - lengths), lengths)
    places += np.arange(len(places))
    return Tokens._make(array[places] for array in tokens)

"""The order in which training reads a corpus.

The corpus may be larger than RAM, and may be sorted by topic or by date. So it is read in short
*blocks*, and in *rounds* that each take blocks from all over it. An epoch's rounds cover it once.
The order follows from the seed alone, so a resumed run can start anywhere in it.

Word vectors take the blocks' tokens just as they come, through a `TokenStream`.

A language model uses `iterate_batches`. A round's blocks are moved to start at line starts, and
their lines are shuffled if each is a history by itself. The result is cut into parallel sequences
of equal length, with no padding. A batch is the next window of those sequences, so a line may run
on into the next batch.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Ids, Indices, Integers
from nce_lm.base.workers import read_ahead
from nce_lm.config.schema import Context
from nce_lm.text.encoded_text import EncodedText, TargetTokens

# So a rank has about a million tokens in RAM at a time, from 512 places in the corpus.
BLOCK_TOKENS = 2048
ROUND_BLOCKS = 512  # for each rank


class BatchPosition(NamedTuple):
    """Where the next batch is. A checkpoint stores this.

    A round seldom fills a whole number of batches, and its last tokens are carried over to start
    the next round's sequences. So the current sequences start at token number `first_token` of
    round number `round`, and the next batch starts `offset` tokens into each of them.
    """

    round: int = 0
    first_token: int = 0
    offset: int = 0


class _BlockOrder(NamedTuple):
    """The order of one rank's blocks, in a corpus of that many tokens."""

    num_tokens: int
    seed: int
    rank: int = 0
    num_ranks: int = 1

    def spans(self, round_number: int) -> Integers:
        """Return the start and the end of each block of a round, as [blocks, 2].

        The corpus is cut into equal stretches, and a round takes one block from each. That needs no
        table of all the blocks, and gives each part of a sorted corpus its due weight in a round.
        """
        num_stretches = ROUND_BLOCKS * self.num_ranks
        max_blocks = self.num_tokens // BLOCK_TOKENS + 2  # There may be a short one at each end.
        # A stretch has this many blocks, so an epoch has this many rounds.
        epoch_rounds = math.ceil(max_blocks / num_stretches)
        epoch, round_in_epoch = divmod(round_number, epoch_rounds)

        epoch_random = np.random.default_rng([self.seed, epoch])
        shift = epoch_random.integers(BLOCK_TOKENS)  # Each epoch cuts its blocks elsewhere.
        # Each stretch starts at a random one of its blocks, and then takes them in turn.
        first_blocks = epoch_random.integers(epoch_rounds, size=num_stretches)
        blocks_in_stretch = (first_blocks + round_in_epoch) % epoch_rounds
        blocks = np.arange(num_stretches) * epoch_rounds + blocks_in_stretch
        starts = blocks * BLOCK_TOKENS - shift

        round_random = np.random.default_rng([self.seed, epoch, round_in_epoch + 1])
        starts = round_random.permutation(starts[starts < self.num_tokens])
        # Deal the blocks out to the ranks. Each round starts at another, so extra blocks even out.
        starts = starts[(self.rank + round_number) % self.num_ranks :: self.num_ranks]
        return np.stack([starts, starts + BLOCK_TOKENS], 1).clip(0, self.num_tokens)


class TokenStream:
    """Hands out the corpus's tokens in the blocks' order, any number at a time and without end."""

    def __init__(self, tokens: int, seed: int) -> None:
        self.corpus_tokens = tokens
        self.taken = 0  # the tokens handed out so far; a resumed run sets this forward
        self._order = _BlockOrder(tokens, seed)
        self._round_number = 0
        self._taken_before_round = 0
        self._spans = self._order.spans(0)

    def take(self, count: int) -> Integers:
        """Return the next `count` tokens, as [spans, 2] of starts and ends in the corpus."""
        start, stop = self.taken, self.taken + count
        spans = [self._overlap_with_round(start, stop)]
        while self._taken_after_round() < stop:
            self._taken_before_round = self._taken_after_round()
            self._round_number += 1
            self._spans = self._order.spans(self._round_number)
            spans.append(self._overlap_with_round(start, stop))
        self.taken = stop
        return np.concatenate(spans)

    def _taken_after_round(self) -> int:
        """Return how many tokens will have been handed out when this round is used up."""
        return self._taken_before_round + int(np.diff(self._spans).sum())

    def _overlap_with_round(self, start: int, stop: int) -> Integers:
        """Return the spans of the corpus that this round gives to the stream's tokens in a range.

        `start` and `stop` count tokens in the order in which they are handed out, as `taken` does.
        """
        lengths = np.diff(self._spans)  # [blocks, 1]
        taken_before_block = self._taken_before_round + lengths.cumsum(0) - lengths
        within_block = (np.array([start, stop]) - taken_before_block).clip(0, lengths)
        is_wanted = within_block[:, 0] < within_block[:, 1]
        overlap: Integers = (self._spans[:, :1] + within_block)[is_wanted]
        return overlap


def iterate_batches(
    text: EncodedText,
    end_id: int,
    context: Context,
    window: int,
    sequences: int,
    seed: int,
    rank_and_count: tuple[int, int] = (0, 1),
    position: BatchPosition = BatchPosition(),  # noqa: B008
    reads_ahead: bool = False,
) -> Iterator[tuple[TargetTokens, BatchPosition]]:
    """Yield batches of [window, sequences] without end, each with the position that follows it.

    In each epoch, every token is a target once, for one of the ranks. `rank_and_count` is this rank
    and the number of ranks. To go on from an earlier call, give the last `position` from it.

    If it `reads_ahead`, another thread prepares the next round while this one's batches are used.
    Otherwise all of a trainer's threads would wait for that.
    """
    order = _BlockOrder(len(text.ids), seed, *rank_and_count)
    rounds = _lay_out_rounds(text, end_id, context, window, sequences, order, position)
    if reads_ahead:
        rounds = read_ahead(rounds, ahead=1)
    for (inputs, targets, resets_history, positions), start in rounds:
        for offset in range(start.offset, len(targets), window):
            rows = slice(offset, offset + window)
            batch = TargetTokens(inputs[rows], targets[rows], resets_history[rows], positions[rows])
            yield batch, BatchPosition(start.round, start.first_token, offset + window)


def _lay_out_rounds(
    text: EncodedText,
    end_id: int,
    context: Context,
    window: int,
    sequences: int,
    order: _BlockOrder,
    position: BatchPosition,
) -> Iterator[tuple[TargetTokens, BatchPosition]]:
    """Yield each round as [whole windows, sequences], with the position of its first batch."""
    carried: list[TargetTokens] = []  # the tokens that were left over from the earlier rounds
    num_to_skip = position.first_token
    for round_number in itertools.count(position.round):
        round_tokens = _read_round(text, end_id, context, order, round_number)
        if round_tokens is None:
            continue
        tokens = _concatenate([*carried, _select(round_tokens, slice(num_to_skip, None))])
        num_to_skip = 0

        num_batches = len(tokens.targets) // (window * sequences)
        sequence_length = num_batches * window
        left_over = _select(tokens, slice(sequence_length * sequences, None))
        carried = [left_over]
        if num_batches == 0:
            continue

        yield _lay_out_in_columns(tokens, sequence_length, sequences), position
        position = BatchPosition(round_number, len(round_tokens.targets) - len(left_over.targets))


def _read_round(
    text: EncodedText, end_id: int, context: Context, order: _BlockOrder, round_number: int
) -> TargetTokens | None:
    """Return the tokens of a round's blocks end to end, or None if this rank has none in it."""
    blocks = []
    for start, stop in order.spans(round_number).tolist():
        # Both ends move by the same rule, so neighbouring blocks still meet.
        start = _next_line_start(text.ids, start, end_id)
        stop = _next_line_start(text.ids, stop, end_id)
        if start < stop:
            block = text.target_tokens(start, stop, end_id, context)
            block.resets_history[0] = True  # What comes before it in the round is not its history.
            blocks.append(block)
    if not blocks:
        return None
    tokens = _concatenate(blocks)
    if context == "stream":
        return tokens
    random = np.random.default_rng([order.seed, round_number, order.rank, order.num_ranks])
    return _shuffle_lines(tokens, random)


def _next_line_start(ids: Ids, index: int, end_id: int) -> int:
    """Return the first start of a line from `index` on, or `index` if none is within a block."""
    if index in (0, len(ids)):
        return index
    follows_line_end = ids[index - 1 : index - 1 + BLOCK_TOKENS] == end_id
    return index + int(np.argmax(follows_line_end))  # If all are false, argmax gives 0.


def _shuffle_lines(tokens: TargetTokens, random: np.random.Generator) -> TargetTokens:
    line_starts = np.flatnonzero(tokens.resets_history)
    line_lengths = np.diff(line_starts, append=len(tokens.resets_history))
    new_order = random.permutation(len(line_starts))
    old_starts = line_starts[new_order]
    lengths = line_lengths[new_order]
    new_starts = lengths.cumsum() - lengths
    # Every token of a line moves by the same distance as the line's start.
    old_indices = np.repeat(old_starts - new_starts, lengths)
    old_indices += np.arange(len(old_indices))
    return _select(tokens, old_indices)


def _lay_out_in_columns(tokens: TargetTokens, length: int, sequences: int) -> TargetTokens:
    """Return the first tokens as [length, sequences], where each column is a run of the text."""
    columns = TargetTokens._make(
        np.ascontiguousarray(array[: length * sequences].reshape(sequences, length).T)
        for array in tokens
    )
    columns.resets_history[0] = True  # No sequence continues the one that was in its column before.
    return columns


def _select(tokens: TargetTokens, index: slice | Indices) -> TargetTokens:
    """Return the tokens with each of their arrays indexed in the same way."""
    return TargetTokens._make(array[index] for array in tokens)


def _concatenate(pieces: list[TargetTokens]) -> TargetTokens:
    return TargetTokens._make(np.concatenate(arrays) for arrays in zip(*pieces, strict=True))

"""The order in which training takes a corpus: a pure function, so that it can start anywhere."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 2048
ROUND_BLOCKS = 512  # for each rank


class Walk:
    """Takes the blocks' tokens in that order, any number at a time."""

    def __init__(self, tokens: int, seed: int) -> None:
        self.place = 0, 0  # a round, and how many of its tokens have been taken
        self._round = lru_cache(1)(partial(blocks_of_round, tokens, seed))

    def take(self, tokens: int) -> NDArray[np.int64]:
        """As starts and ends."""
        parts = []
        while tokens:
            number, taken = self.place
            spans = self._round(number)
            lengths = spans[:, 1] - spans[:, 0]
            before, total = (lengths.cumsum() - lengths)[:, None], int(lengths.sum())
            stop = min(taken + tokens, total)
            spans = spans[:, :1] + (np.array([taken, stop]) - before).clip(0, lengths[:, None])
            parts.append(spans[spans[:, 0] < spans[:, 1]])
            tokens -= stop - taken
            self.place = (number, stop) if stop < total else (number + 1, 0)
        return np.concatenate(parts)


def blocks_of_round(
    tokens: int, seed: int, number: int, share: tuple[int, int] = (0, 1)
) -> NDArray[np.int64]:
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

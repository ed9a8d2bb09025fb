"""The order in which training takes a corpus: a pure function, so that it can start anywhere."""

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 2048
ROUND_BLOCKS = 512  # for each rank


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


class Walk:
    """Takes the tokens of those blocks in their order, any number at a time."""

    def __init__(self, tokens: int, seed: int) -> None:
        self.tokens, self.taken = tokens, 0  # `taken` may be set forward
        self._seed = seed
        self._number, self._start = 0, 0  # of the current round, and the tokens before it
        self._spans = blocks_of_round(tokens, seed, 0)

    def take(self, count: int) -> NDArray[np.int64]:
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
            self._spans = blocks_of_round(self.tokens, self._seed, self._number)

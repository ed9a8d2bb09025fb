"""Recognises that a decoder is saying one phrase over and over.

Once a decoder has repeated a phrase, each further copy costs it almost nothing. A beam search ranks
hypotheses by their mean log-probability, so it prefers such a loop to the true transcript. Any
change to the scores can let a loop into the beam, however small the change is. So it is not enough
to withhold rewards from a loop: the loop has to cost something.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

# A short phrase may be repeated for this many tokens at no cost, as in "no, no, no, no" or
# "1,000,000,000". A longer phrase may be said twice.
_FREE_TOKENS = 6


def ends_in_repeated_pair(tokens: Sequence[int]) -> bool:
    """Return whether the last two tokens have stood together before."""
    pairs = list(pairwise(tokens))
    return bool(pairs) and pairs[-1] in pairs[:-1]


def loop_penalties(tokens: Sequence[int]) -> dict[int, float]:
    """Return the tokens that would prolong a loop at the end of the text, with a penalty for each.

    The penalty is 1 nat for the first token beyond the free repeats, and doubles with each token
    after that, so every loop ends.
    """
    backwards = np.array(tokens[::-1])
    periods = np.flatnonzero(backwards[1:] == backwards[:1]) + 1
    penalties: dict[int, float] = {}
    for period in periods.tolist():
        is_copy = backwards[:-period] == backwards[period:]
        copied = len(is_copy) if is_copy.all() else int(is_copy.argmin())
        excess = copied - max(period, _FREE_TOKENS)
        if excess >= 0:
            token = tokens[-period]
            penalties[token] = max(penalties.get(token, 0), 2.0 ** min(excess, 10))
    return penalties

"""Recognises that a decoder is saying the same things over and over.

Once a decoder has repeated a phrase, each further copy costs it almost nothing. A beam search ranks
hypotheses by their mean log-probability, so it prefers such a loop to the true transcript. Any
change to the scores can let a loop into the beam, however small the change is. So it is not enough
to withhold rewards from a loop: the loop has to cost something.

There are two penalties. One falls on the next token of an exact loop, and ends most loops early. A
decoder can dodge it by varying its words, so the other falls on all text once little of it is new.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# Repeats are looked for among this many tokens, which is all that Whisper writes for a segment.
_RECENT_TOKENS = 448
# A short phrase may be repeated for this many tokens at no cost, as in "no, no, no, no" or
# "1,000,000,000". Marks do not count. A longer phrase may be said twice.
_FREE_TOKENS = 4
# A token is stale if the phrase that it ends has come twice before. Phrases are measured in
# characters, because some scripts take several tokens for each letter. These constants were
# tuned on whisper-tiny's loops in garbled speech, and checked on prose in many languages.
_PHRASE_CHARACTERS = 10
_FREE_STALENESS = 30
_RECOVERY = 0.25
_NATS_PER_CHARACTER = 0.5


class Transcript(NamedTuple):
    """The recent text of one hypothesis, without its timestamps."""

    tokens: tuple[int, ...] = ()
    lengths: tuple[float, ...] = ()  # of each token, in characters
    phrases: tuple[int, ...] = ()  # a hash of the phrase that each token ends
    staleness: float = 0.0  # a stale character adds 1, and a new one takes off `_RECOVERY`
    ends_stale: bool = False

    def extended(self, token: int, length: float) -> "Transcript":
        """Return the transcript with one more token, which has that many characters."""
        tokens = (*self.tokens[1 - _RECENT_TOKENS :], token)
        lengths = (*self.lengths[1 - _RECENT_TOKENS :], length)
        size = 1
        while size < len(tokens) and sum(lengths[-size:]) < _PHRASE_CHARACTERS:
            size += 1
        phrase = hash(tokens[-size:])
        is_stale = self.phrases.count(phrase) >= 2
        if is_stale:
            staleness = self.staleness + length
        else:
            staleness = max(self.staleness - _RECOVERY * length, 0)
        phrases = (*self.phrases[1 - _RECENT_TOKENS :], phrase)
        return Transcript(tokens, lengths, phrases, staleness, is_stale)

    def text_penalty(self) -> float:
        """Return the cost of further text, which grows until the decoder stops or moves on."""
        if not self.ends_stale:
            return 0.0
        return _NATS_PER_CHARACTER * max(self.staleness - _FREE_STALENESS, 0)


def ends_in_repeated_pair(tokens: Sequence[int]) -> bool:
    """Return whether the last two tokens have stood together before."""
    pairs = list(pairwise(tokens))
    return bool(pairs) and pairs[-1] in pairs[:-1]


def loop_penalties(tokens: Sequence[int]) -> dict[int, float]:
    """Return the tokens that would prolong an exact loop at the end, with a penalty for each.

    The penalty is 1 nat for the first token beyond the free repeats, and doubles with each token
    after that.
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

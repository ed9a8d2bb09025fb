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
# "1,000,000,000". Punctuation does not count. A longer phrase may be said twice.
_FREE_TOKENS = 4
# The penalty on an exact loop stops doubling at 1,024 nats, which no decoder's score outweighs.
_MAX_DOUBLINGS = 10

# A token is stale if the phrase that it ends has come twice before. Phrases are measured in
# characters, because some scripts take several tokens for each letter. These constants were
# tuned on whisper-tiny's loops in garbled speech, and checked on prose in many languages.
_PHRASE_CHARACTERS = 10
_FREE_STALENESS = 30  # In characters.
_RECOVERY_PER_CHARACTER = 0.25
_NATS_PER_STALE_CHARACTER = 0.5


class Transcript(NamedTuple):
    """The recent text of one hypothesis, without its timestamps."""

    tokens: tuple[int, ...] = ()
    lengths: tuple[float, ...] = ()  # Of each token, in characters.
    phrase_hashes: tuple[int, ...] = ()  # Of the phrase that each token ends.
    # A stale character adds 1 to this, and any other takes off `_RECOVERY_PER_CHARACTER`.
    staleness: float = 0.0
    is_last_token_stale: bool = False

    def extended(self, token: int, length: float) -> "Transcript":
        """Return the transcript with one more token, which has that many characters."""
        num_kept = _RECENT_TOKENS - 1
        tokens = (*self.tokens[-num_kept:], token)
        lengths = (*self.lengths[-num_kept:], length)
        # The token's phrase is the fewest last tokens that have enough characters.
        phrase_size = 1
        while phrase_size < len(tokens) and sum(lengths[-phrase_size:]) < _PHRASE_CHARACTERS:
            phrase_size += 1
        phrase_hash = hash(tokens[-phrase_size:])
        is_stale = self.phrase_hashes.count(phrase_hash) >= 2
        if is_stale:
            staleness = self.staleness + length
        else:
            staleness = max(self.staleness - _RECOVERY_PER_CHARACTER * length, 0)
        phrase_hashes = (*self.phrase_hashes[-num_kept:], phrase_hash)
        return Transcript(tokens, lengths, phrase_hashes, staleness, is_stale)

    def text_penalty(self) -> float:
        """Return the cost in nats of any more text. It grows until the decoder moves on."""
        if not self.is_last_token_stale:
            return 0.0
        return _NATS_PER_STALE_CHARACTER * max(self.staleness - _FREE_STALENESS, 0)


def ends_in_repeated_pair(tokens: Sequence[int]) -> bool:
    """Return whether the last two tokens have stood together before."""
    pairs = list(pairwise(tokens))
    return bool(pairs) and pairs[-1] in pairs[:-1]


def loop_penalties(tokens: Sequence[int]) -> dict[int, float]:
    """Return the tokens that would prolong an exact loop at the end, with a penalty for each.

    The penalty is 1 nat for the first token beyond the free repeats, and doubles with each token
    after that. So for A B A B A B, the token A costs 1 nat, and B would then cost 2.
    """
    if not tokens:
        return {}
    latest_first = np.array(tokens[::-1])
    # A loop's period can only be the distance back to an earlier copy of the last token.
    periods = np.flatnonzero(latest_first[1:] == tokens[-1]) + 1
    penalties: dict[int, float] = {}
    for period in periods.tolist():
        # Count how many of the last tokens each repeat the token that came one period before.
        is_repeat = latest_first[:-period] == latest_first[period:]
        first_mismatch = int(is_repeat.argmin())
        num_repeats = len(is_repeat) if is_repeat.all() else first_mismatch
        excess = num_repeats - max(period, _FREE_TOKENS)
        if excess >= 0:
            next_token = tokens[-period]
            penalty = 2.0 ** min(excess, _MAX_DOUBLINGS)
            penalties[next_token] = max(penalties.get(next_token, 0), penalty)
    return penalties

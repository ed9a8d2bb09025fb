"""How far to trust the model, judged from the decoder's own scores.

A model can do harm in two ways. Whisper invents text for silence, and a model would help it on. And
a model of another domain pulls a transcript towards the wrong words.

A token that the decoder is sure of is nearly always right, so such confident tokens are a test of
the model. Its fit is its mean natural log-probability for them.
"""

from typing import Any, NamedTuple

# Silence shows in the entropy of the first token of text, in nats, which is higher after a
# timestamp for speech as well. A beam search also shows how much probability was left after it
# suppressed such tokens as "[" and the end of the text, and speech leaves most of it. Tuned with
# whisper-tiny on hiss, LibriSpeech and the first 100 clips of Earnings-22.
_SILENT_ENTROPY = 3.8
_SILENT_ENTROPY_AFTER_TIMESTAMP = 4.6
_MIN_UNSUPPRESSED_IN_SPEECH = 0.85
# Probabilities add up to no more than this, with rounding. A higher total must come from logits.
_MAX_TOTAL_PROBABILITY = 1.01

# The fit was -4.2 to -4.7 for models of the right domain, and -5.5 to -6.7 for others. The
# constants from here on were tuned on the same speech as those above.
_GOOD_FIT = -4.3
_BAD_FIT = -5.8
# A segment starts as if it had this many tokens of this log-probability.
_PRIOR_TOKENS = 12
_PRIOR_FIT = -4.9
# One unknown name counts as no worse than this.
_MIN_LOG_PROB = -12.0
# Over many segments the fit is known well enough to switch the model off below this value.
_MIN_LONG_TERM_FIT = -5.2
_LONG_TERM_TOKENS = 500


class Evidence(NamedTuple):
    """What the decoder has shown so far about one segment."""

    is_silent: bool | None = None  # None until the decoder is allowed to write text.
    num_tokens: int = _PRIOR_TOKENS  # The number of confident tokens.
    total_log_prob: float = _PRIOR_TOKENS * _PRIOR_FIT  # The model's, for those tokens.

    def after_token(self, log_prob: float) -> "Evidence":
        """Return the evidence after a confident token, given the model's log-probability for it."""
        total = self.total_log_prob + max(log_prob, _MIN_LOG_PROB)
        return self._replace(num_tokens=self.num_tokens + 1, total_log_prob=total)

    def trust(self) -> float:
        """Return the fraction of its weight that the model gets: 0 at a bad fit, 1 at a good."""
        if self.is_silent:
            return 0.0
        fit = self.total_log_prob / self.num_tokens
        fraction = (fit - _BAD_FIT) / (_GOOD_FIT - _BAD_FIT)
        return min(max(fraction, 0.0), 1.0)


class LongTermFit:
    """A running mean of the model's fit, over the latest confident tokens of all searches.

    One segment has too few tokens to tell a model of a nearby domain from one of the right domain.
    This mean gives only a yes or a no, so it does not affect the scores of a model that fits.
    """

    def __init__(self) -> None:
        # It starts as if a few segments had fitted well, so that a few rare words do not spoil it.
        self._num_tokens = 3 * _PRIOR_TOKENS
        self._fit = _GOOD_FIT

    def add(self, log_prob: float) -> None:
        """Count a confident token, given the model's log-probability for it."""
        self._num_tokens = min(self._num_tokens + 1, _LONG_TERM_TOKENS)
        self._fit += (max(log_prob, _MIN_LOG_PROB) - self._fit) / self._num_tokens

    def is_good_enough(self) -> bool:
        """Return whether the model should count for anything at all."""
        return self._fit >= _MIN_LONG_TERM_FIT


def sounds_silent(scores: Any, is_after_timestamp: bool) -> bool:
    """Return whether Whisper is only guessing at a segment's first token of text.

    `scores` is a tensor with its score for each token at that step.
    """
    probs = scores.float().softmax(-1)
    entropy = -float(probs.xlogy(probs).sum())
    # A beam search gives log-probabilities. Other searches give logits, whose total means nothing.
    unsuppressed = float(scores.float().exp().sum())
    little_was_suppressed = _MIN_UNSUPPRESSED_IN_SPEECH < unsuppressed < _MAX_TOTAL_PROBABILITY
    threshold = _SILENT_ENTROPY_AFTER_TIMESTAMP if is_after_timestamp else _SILENT_ENTROPY
    return entropy > threshold and not little_was_suppressed

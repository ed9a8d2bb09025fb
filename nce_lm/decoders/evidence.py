"""How far to trust a model, judged from the decoder's own scores."""

from typing import Any, NamedTuple

# Whisper invents text for silence, and a model would help it on. Silence shows in the entropy of
# the first token of text, which is higher after a timestamp for speech as well. A beam search also
# shows how much probability was left after it suppressed such tokens as "[" and the end of the
# text. Tuned with whisper-tiny on hiss, LibriSpeech and the first 100 clips of Earnings-22.
_SILENT_ENTROPY = 3.8
_SILENT_ENTROPY_AFTER_TIMESTAMP = 4.6
_SPOKEN_SHARE = 0.85

# A model's fit is its mean log-probability for the tokens that the decoder is sure of. It was -4.2
# to -4.7 for models of the right domain, and -5.5 to -6.7 for others. These constants were tuned on
# the same speech.
_GOOD_FIT = -4.3
_BAD_FIT = -5.8
# A segment starts as if it had this many tokens of this log-probability.
_PRIOR_TOKENS = 12
_PRIOR_FIT = -4.9
# One unknown name counts as no worse than this.
_LOWEST_LOG_PROB = -12.0
# Over many segments the fit is known well enough to switch the model off below this value.
_LEAST_LASTING_FIT = -5.2
_REMEMBERED_TOKENS = 500


class Evidence(NamedTuple):
    """What the decoder has shown so far about one segment."""

    is_silent: bool | None = None  # None until the decoder is allowed to write text
    token_count: int = _PRIOR_TOKENS  # of the decoder's confident tokens
    total_log_prob: float = _PRIOR_TOKENS * _PRIOR_FIT  # the model's, for those tokens

    def after_token(self, log_prob: float) -> "Evidence":
        """Count a confident token, given the model's log-probability for it."""
        total = self.total_log_prob + max(log_prob, _LOWEST_LOG_PROB)
        return self._replace(token_count=self.token_count + 1, total_log_prob=total)

    def trust(self) -> float:
        """Return the share of its weight that the model gets, from 0 to 1."""
        if self.is_silent:
            return 0.0
        fit = self.total_log_prob / self.token_count
        return min(max((fit - _BAD_FIT) / (_GOOD_FIT - _BAD_FIT), 0.0), 1.0)


class TrackRecord:
    """A running mean of the model's fit, over the latest confident tokens of all searches.

    One segment has too few tokens to tell a model of a nearby domain from one of the right domain.
    The record gives only a yes or a no, so it does not affect the scores of a model that fits.
    """

    def __init__(self) -> None:
        # It starts with a good record of a few segments, so that a few rare words do not spoil it.
        self._token_count = 3 * _PRIOR_TOKENS
        self._fit = _GOOD_FIT

    def add(self, log_prob: float) -> None:
        """Count a confident token, given the model's log-probability for it."""
        self._token_count = min(self._token_count + 1, _REMEMBERED_TOKENS)
        self._fit += (max(log_prob, _LOWEST_LOG_PROB) - self._fit) / self._token_count

    def fits(self) -> bool:
        """Return whether the model should have any say."""
        return self._fit >= _LEAST_LASTING_FIT


def sounds_silent(scores: Any, after_timestamp: bool) -> bool:
    """Return whether Whisper's scores for a segment's first token of text are only a guess."""
    probs = scores.float().softmax(-1)
    entropy = -float(probs.xlogy(probs).sum())
    # A beam search gives log-probabilities. Other searches give logits, whose total means nothing.
    total = float(scores.float().exp().sum())
    little_was_suppressed = _SPOKEN_SHARE < total < 1.01
    threshold = _SILENT_ENTROPY_AFTER_TIMESTAMP if after_timestamp else _SILENT_ENTROPY
    return entropy > threshold and not little_was_suppressed

"""How far to trust a model in one segment, judged from the decoder's own scores."""

from typing import Any, NamedTuple

# Whisper invents text for silence, and a model would help it on. Silence shows in the entropy of
# the first token of text, which is higher after a timestamp for speech as well. A beam search also
# shows how much probability was left after it suppressed such tokens as "[" and the end of the
# text. Tuned with whisper-tiny on hiss, LibriSpeech and the first 100 clips of Earnings-22.
_SILENT_ENTROPY = 3.8
_SILENT_ENTROPY_AFTER_TIMESTAMP = 4.6
_SPOKEN_SHARE = 0.85

# A token that the decoder gives this probability is nearly always right, so it tests the model.
_CONFIDENT = 0.9
# The model's mean log-probability for such tokens was -4.2 to -4.7 with models of the right domain,
# and -5.5 to -6.7 with others. These constants were tuned on the same speech.
_GOOD_FIT = -4.3
_BAD_FIT = -5.8
# A segment starts as if it had this many tokens of this log-probability.
_PRIOR_TOKENS = 12
_PRIOR_FIT = -4.9
# One unknown name counts as no worse than this.
_LOWEST_LOG_PROB = -12.0


class Evidence(NamedTuple):
    """What the decoder has shown so far about one segment."""

    is_silent: bool | None = None  # None until the decoder is allowed to write text
    token_count: int = _PRIOR_TOKENS  # of the decoder's confident tokens
    total_log_prob: float = _PRIOR_TOKENS * _PRIOR_FIT  # the model's, for those tokens

    def after_token(self, confidence: float, log_prob: float) -> "Evidence":
        """Count a token, given the decoder's probability and the model's log-probability for it."""
        if confidence < _CONFIDENT:
            return self
        total = self.total_log_prob + max(log_prob, _LOWEST_LOG_PROB)
        return self._replace(token_count=self.token_count + 1, total_log_prob=total)

    def trust(self) -> float:
        """Return the share of its weight that the model gets, from 0 to 1."""
        if self.is_silent:
            return 0.0
        fit = self.total_log_prob / self.token_count
        return min(max((fit - _BAD_FIT) / (_GOOD_FIT - _BAD_FIT), 0.0), 1.0)


def sounds_silent(scores: Any, after_timestamp: bool) -> bool:
    """Return whether Whisper's scores for a segment's first token of text are only a guess."""
    probs = scores.float().softmax(-1)
    entropy = -float(probs.xlogy(probs).sum())
    # A beam search gives log-probabilities. Other searches give logits, whose total means nothing.
    total = float(scores.float().exp().sum())
    little_was_suppressed = _SPOKEN_SHARE < total < 1.01
    threshold = _SILENT_ENTROPY_AFTER_TIMESTAMP if after_timestamp else _SILENT_ENTROPY
    return entropy > threshold and not little_was_suppressed

"""A shortcut for programs that score one short text at a time, where Python is most of the cost."""

import math

from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.compiled import CoreBackend, ShortTextScore
from nce_lm.text.token_encoder import TokenEncoder

# A longer text gains from several threads, which the shortcut does not use.
_MAX_BYTES = 1 << 14


class ShortTextScorer:
    """Scores a record of whole lines by one call to the core."""

    def __init__(self, backend: CoreBackend, method: LogZMethod, encoder: TokenEncoder) -> None:
        self._score_in_core = backend.short_text_function(method)
        self._encode = encoder.encode
        self._core_can_tokenise = (
            encoder.splits_at_spaces and not backend.model.config.text.lowercase
        )
        self._num_calls = 0

    def score(self, text: bytes) -> ShortTextScore | None:
        """Return the score of clean text, or None if the caller must use `Scorer.score_records`.

        Only that way notices when a warning or an error is due. So calls number 1, 2, 4, 8 and so
        on are sent there, which is enough to tell, and so is any text whose score is not finite.
        """
        self._num_calls += 1
        is_power_of_two = self._num_calls.bit_count() == 1
        if is_power_of_two or len(text) >= _MAX_BYTES:
            return None
        result = self._score_in_core(text if self._core_can_tokenise else self._encode(text))
        log_prob = result[0]
        return result if log_prob > -math.inf else None

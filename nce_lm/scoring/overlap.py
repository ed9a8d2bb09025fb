"""Notices text that a model has counted, and so finds far more likely than new text."""

import logging

from nce_lm.models.gate import Mixture

_FEWEST_TOKENS = 50
_LEAST_SHARE = 0.2

log = logging.getLogger(__name__)


class Overlap:
    """In new text, more of the longest n-grams were never counted than were counted just once."""

    def __init__(self) -> None:
        self._tokens = self._never = self._once = 0
        self._has_warned = False

    def add(self, mixture: Mixture) -> None:
        by_count, alike = mixture.log_parts[..., 1:].isfinite().chunk(2, -1)
        is_repeated, is_known = by_count[..., -1], alike[..., -1]
        self._tokens += is_known.numel()
        self._never += int((~is_known).sum())
        self._once += int((is_known & ~is_repeated).sum())

    @property
    def is_large(self) -> bool:
        return self._once > max(self._never, _LEAST_SHARE * self._tokens, _FEWEST_TOKENS)

    def warn(self, name: str) -> None:
        """If there is cause, and only once."""
        if self.is_large and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"much of {name} is in the model's n-gram counts, so it seems far more likely than "
                "new text, junk too. Use text that the model has not seen or, to judge a model's "
                "own corpus, train it with --ngrams 0."
            )

"""Notices text that a model has counted, and therefore finds far likelier than new text."""

import numpy as np

from nce_lm.base.arrays import Ids
from nce_lm.base.errors import log
from nce_lm.base.names import option

# Fewer n-grams that were counted once, in number or as a fraction of the text, may be chance. Both
# were chosen by judgement.
_MIN_SINGLETONS = 50
_MIN_SINGLETON_FRACTION = 0.2


class Overlap:
    """Tallies how often a text's full-length n-grams were counted in the model's corpus.

    In new text, more of them were never counted than were counted exactly once. In the corpus
    itself, it is the other way round.
    """

    def __init__(self) -> None:
        self._num_tokens = 0
        self._num_unseen = 0
        self._num_singletons = 0
        self._has_warned = False

    def add(self, longest_ngram_counts: Ids) -> None:
        """Take in some more tokens, given the count of each one's full-length n-gram."""
        self._num_tokens += len(longest_ngram_counts)
        self._num_unseen += int(np.count_nonzero(longest_ngram_counts == 0))
        self._num_singletons += int(np.count_nonzero(longest_ngram_counts == 1))

    @property
    def is_large(self) -> bool:
        """Whether much of the text so far seems to be from the corpus."""
        by_chance = max(_MIN_SINGLETON_FRACTION * self._num_tokens, _MIN_SINGLETONS)
        return self._num_singletons > max(self._num_unseen, by_chance)

    def warn_if_large(self, text_name: str) -> None:
        """Log a warning, at most once."""
        if self.is_large and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"much of {text_name} is in the model's n-gram counts, so it seems far more likely "
                f"than new text. To measure it as new text, give `score` {option('--leave-out')}."
            )

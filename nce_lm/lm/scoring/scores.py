"""The scores of a batch of records, and the figures that are derived from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.base.logarithms import LN_2, LN_10, MAX_LOG_PERPLEXITY
from nce_lm.base.properties import cached_property
from nce_lm.io.symbols import END, LINE_END
from nce_lm.text.file_encoder import tokenise_segments
from nce_lm.text.tokenizers import Tokenizer


@dataclass(frozen=True)
class Scores:
    """Each property is an array with one figure for each record.

    A record that could not be read has a single token, whose log-probability is NaN.
    """

    text: bytes  # The clean text of all the records.
    tokenizer: Tokenizer
    ids: Ids  # [tokens]
    token_log_probs: Doubles  # [tokens]
    boundaries: Indices  # [records + 1]: record i has the tokens from boundaries[i] up to the next.
    last_lines: Indices | slice  # Selects each record's last line from among all the lines.
    # With the document cache: the fraction of each record's cost that the cache saves.
    repetitions: Doubles | None = None
    # The id of </s>, if the lines are fragments whose ends are not scored or counted.
    unscored_id: int | None = None

    @cached_property
    def log_probs(self) -> Doubles:
        return np.add.reduceat(self.token_log_probs, self.boundaries[:-1])

    @property
    def token_counts(self) -> Indices:
        if self.unscored_id is None:
            return np.diff(self.boundaries)
        return np.add.reduceat(self.ids != self.unscored_id, self.boundaries[:-1], dtype=np.intp)

    @property
    def oov_counts(self) -> Indices:
        return np.add.reduceat(self.ids < 0, self.boundaries[:-1], dtype=np.intp)

    @cached_property
    def byte_counts(self) -> Indices:
        """The bytes of clean text, counting one for each line's end."""
        return np.diff(core.find_line_ends(self.text)[self.last_lines], prepend=0)

    @property
    def bits(self) -> Doubles:
        return -self.log_probs / LN_2

    @property
    def perplexities(self) -> Doubles:
        nats_per_token = -self.log_probs / self._nonzero_token_counts
        return np.exp(np.minimum(nats_per_token, MAX_LOG_PERPLEXITY))

    def differences(self, against: "Scores") -> Doubles:
        """Return Moore and Lewis's cross-entropy difference from another model's scores.

            (log₁₀ p_against - log₁₀ p) / tokens

        Both sides are divided by this model's count of tokens, so the other model may have another
        tokenizer.
        """
        return (against.log_probs - self.log_probs) / (LN_10 * self._nonzero_token_counts)

    def tokens(self) -> Iterator[str]:
        """Yield the text of every token. They are not kept, since they could fill the memory."""
        return iterate_tokens(self.text, self.tokenizer)

    @property
    def _nonzero_token_counts(self) -> Indices:
        return np.maximum(self.token_counts, 1)  # A blank fragment has no token.


def iterate_tokens(text: bytes, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield the tokens of clean text, with </s> at the end of each line."""
    tokens = chain.from_iterable(tokenise_segments(text, tokenizer))
    return (END if token == LINE_END else token for token in tokens)

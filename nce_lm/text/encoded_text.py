"""A text as token ids, and the inputs and targets that a language model reads from it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Ids, Indices, Integers
from nce_lm.config.schema import Context

_BLOCK_IDS = 1 << 20


class TargetTokens(NamedTuple):
    """Tokens to predict. The arrays have one shape: [tokens], or [window, sequences] in a batch."""

    inputs: Ids  # the token before each target; </s> also serves as <s>
    targets: Ids
    resets_history: Booleans  # true where the history is forgotten before the input is read
    positions: Indices  # the position of each target in the text


@dataclass(frozen=True)
class EncodedText:
    """The token ids of a text. Every line ends with the id of </s>."""

    ids: Ids  # memory-mapped, if the text is a corpus
    document_starts: Integers  # the position in `ids` at which each document starts
    byte_count: int  # the size of the clean text

    def blocks(self) -> Iterator[Ids]:
        """Yield the ids in blocks, so that work on a large corpus needs little RAM."""
        for start in range(0, len(self.ids), _BLOCK_IDS):
            yield self.ids[start : start + _BLOCK_IDS]

    def target_tokens(self, start: int, stop: int, end_id: int, context: Context) -> TargetTokens:
        """Return the targets `ids[start:stop]`, with their inputs.

        The history is forgotten at each line if the context is "line", and otherwise only at each
        document.
        """
        targets = np.asarray(self.ids[start:stop])
        first_input = self.ids[start - 1] if start else end_id
        inputs = np.concatenate([[first_input], targets[:-1]], dtype=targets.dtype)
        positions = np.arange(start, start + len(targets))
        if context == "line":
            resets_history = inputs == end_id
        else:
            resets_history = np.zeros(len(targets), bool)
            first_document, end_document = self.document_starts.searchsorted([start, stop])
            resets_history[self.document_starts[first_document:end_document] - start] = True
        return TargetTokens(inputs, targets, resets_history, positions)

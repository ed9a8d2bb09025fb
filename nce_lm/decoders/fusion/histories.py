"""Reads a hypothesis's tokens, to get the model's state and the text that loops are sought in."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from nce_lm.api.model import Model
from nce_lm.decoders.fusion.loops import Transcript
from nce_lm.decoders.fusion.token_map import TokenMap


class History(NamedTuple):
    """What has been read of one hypothesis."""

    state: Hashable  # The model's state.
    # Whether the model has just passed over a token such as " (", whose space the next token takes.
    has_dropped_space: bool = False
    transcript: Transcript = Transcript()


class HistoryReader:
    """Extends histories by the decoder's tokens. `start` is the history of an empty text."""

    def __init__(self, model: Model, token_map: TokenMap) -> None:
        self._model = model
        self._token_map = token_map
        self.start = History(model.start())

    def read(self, history: History, tokens: Sequence[int]) -> History:
        """Return the history after some more of the decoder's tokens."""
        token_map = self._token_map
        state, has_dropped_space, transcript = history
        for token in tokens:
            if token in token_map.control_tokens:
                transcript = Transcript()
            elif token in token_map.text_tokens:
                transcript = transcript.extended(token, token_map.lengths[token])

            if token in token_map.line_breaks:
                state = self.start.state
                has_dropped_space = False
            elif token in token_map.model_ids:
                ids = token_map.model_ids[token]
                for model_id in ids.after_dropped_space if has_dropped_space else ids.usual:
                    _, state = self._model.advance(state, model_id)
                has_dropped_space = False
            elif token in token_map.dropped_spaces:
                has_dropped_space = True
        return History(state, has_dropped_space, transcript)

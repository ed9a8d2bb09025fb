"""Follows a batch of lines as they are generated, and predicts the next token of each."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from nce_lm.base.arrays import Array, Doubles, Ids, Indices, Integers
from nce_lm.lm.backends.base import Backend, LogZMethod
from nce_lm.lm.backends.compiled import CoreBackend
from nce_lm.lm.backends.network import NetworkBackend

NOT_DRAWN = -1  # It stands in for a token that `draw_quickly` could not draw.


class Predictor(ABC):
    """Wherever a method takes `lines`, they are indices into the batch."""

    backend: Backend

    @abstractmethod
    def read(self, inputs: Integers, lines: Indices) -> None:
        """Read [tokens, all lines] more ids. Only those lines will be asked about again."""

    @abstractmethod
    def distributions(self, lines: Indices) -> Array:
        """Return the log-probabilities of the next token, as [lines, vocabulary]."""

    def draw_quickly(self, lines: Indices, uniforms: Doubles) -> Ids:
        """Draw each line's next token, if there is a quicker way than from `distributions`."""
        return np.full(len(lines), NOT_DRAWN, np.int32)


def make_predictor(backend: Backend, num_lines: int) -> Predictor:
    """Return a predictor whose lines have read nothing yet."""
    if isinstance(backend, NetworkBackend):
        return _NetworkPredictor(backend, num_lines)
    return _MixturePredictor(backend, num_lines)


class _NetworkPredictor(Predictor):
    """Follows the lines with a single model, whose network reads all of them at once."""

    backend: NetworkBackend

    def __init__(self, backend: NetworkBackend, num_lines: int) -> None:
        self.backend = backend
        # The ids of each line's last few tokens, as [lines, tokens], with the newest on the right.
        self._latest_words = backend.line_start_words(num_lines)
        self._recurrent_states: Any = None

    def read(self, inputs: Integers, lines: Indices) -> None:
        for ids in inputs.astype(np.int32):
            self._latest_words = np.column_stack([self._latest_words[:, 1:], ids])
            self._hidden, self._recurrent_states = self.backend.advance_network(
                self._latest_words, self._recurrent_states
            )

    def distributions(self, lines: Indices) -> Array:
        return self.backend.distributions(self._hidden[lines], self._latest_words[lines])

    def draw_quickly(self, lines: Indices, uniforms: Doubles) -> Ids:
        if not isinstance(self.backend, CoreBackend):
            return super().draw_quickly(lines, uniforms)
        return self.backend.sample_next_words(
            self._hidden[lines], self._latest_words[lines], uniforms
        )


class _MixturePredictor(Predictor):
    """Follows the lines with a mixture, which has no one network, by stepping each line's state."""

    def __init__(self, backend: Backend, num_lines: int) -> None:
        self.backend = backend
        # The steps' scores are not used, so a quick estimate of ln Z will do.
        self._step = backend.step_function(LogZMethod("learnt"))
        self._states = [backend.start_state] * num_lines

    def read(self, inputs: Integers, lines: Indices) -> None:
        for line in lines:
            for token_id in inputs[:, line].tolist():
                self._states[line] = self._step(self._states[line], token_id)[1]

    def distributions(self, lines: Indices) -> Array:
        return self.backend.next_log_probs([self._states[line] for line in lines])

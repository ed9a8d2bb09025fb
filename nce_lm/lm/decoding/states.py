"""A line a word at a time, as a decoder builds it."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.base.errors import NceLmError
from nce_lm.base.properties import cached_property
from nce_lm.io.cleaning import clean_string
from nce_lm.io.symbols import END, START
from nce_lm.lm.backends.base import FOREIGN_STATE, AdvanceFunction, Backend, State
from nce_lm.lm.backends.compiled import CoreBackend
from nce_lm.lm.backends.log_z import choose_log_z, default_log_z
from nce_lm.lm.model import ScoringModel
from nce_lm.lm.scoring.fragments import FirstTokenScorer
from nce_lm.text.tokenizers import WhitespaceTokenizer

# The state before a fragment, which has no history at all.
FRAGMENT = "fragment"

_REMEMBERED_WORDS = 1 << 17


class Speller:
    """A word's tokens, as it would have them in a line."""

    def __init__(self, model: ScoringModel) -> None:
        self._tokenizer, self._vocabulary = model.tokenizer, model.vocabulary
        self.ids_of = lru_cache(_REMEMBERED_WORDS, typed=True)(self._number)

    def knows(self, word: str | bytes) -> bool:
        ids = self.ids_of(word, False)
        return bool(ids) and min(ids) >= 0 and self._vocabulary.unk_id not in ids

    def _number(self, word: str | bytes | int, opens_line: bool) -> tuple[int, ...]:
        if isinstance(word, int | np.integer):
            size = len(self._vocabulary)
            if not 0 <= word < size:
                raise NceLmError(f"there is no token {word}: the ids go from 0 to {size - 1}.")
            return (int(word),)
        if isinstance(word, bytes):
            word = word.decode(errors="replace")
        if not isinstance(word, str):
            raise TypeError(f"a word is a string or an id, not a {type(word).__name__}.")
        if word == END:
            return (self._vocabulary.end_id,)
        # Beside another word, since a line's own marks are dropped from its ends.
        text = clean_string(f"a {word} a".replace("\n", " "), "the word")
        words = self._tokenizer.remove_invisibles(text).decode().split()[1:-1]
        opening = opens_line and words[:1] == [START]
        split = self._tokenizer.split_word
        tokens = [
            x for at, w in enumerate(words[opening:]) for x in split(w, opens_line and not at)
        ]
        return tuple(self._vocabulary.encode_for_scoring(tokens).tolist())


class Stepper:
    """Its scores are those that `Scorer` gives the whole line. Threads may share it."""

    def __init__(self, backend: Backend, speller: Speller) -> None:
        if backend.model.config.text.reverse:
            raise NceLmError(
                f"{backend.model.source.path} reads each line from its end, so it cannot go on "
                "from the start of one. Score whole lines with it, or use a model without "
                "--reverse."
            )
        self.model, self.backend = backend.model, backend.for_single_tokens
        self._method = choose_log_z(backend, default_log_z(self.model), oov_penalty=True)
        self._tokenizer, self._vocabulary = backend.model.tokenizer, backend.model.vocabulary
        self.start, self.step = self.backend.start_state, self.backend.step_function(self._method)
        self.ids_of = speller.ids_of

    def quickest(self) -> AdvanceFunction:
        """`advance`, with no Python for a usual word."""
        if isinstance(self.backend, CoreBackend) and isinstance(
            self._tokenizer, WhitespaceTokenizer
        ):
            return self.backend.advance_function(self._method, self.advance)
        return self.advance

    def advance(self, state: State, word: str | bytes | int) -> tuple[float, State, int]:
        """As a backend's `Step`, for all the word's tokens."""
        try:
            if type(state) is str and state == FRAGMENT:  # bytes are slow to differ from a string
                return self._open_fragment(word)
            total, matched = 0.0, 1
            for index in self.ids_of(word, state == self.start):
                log_prob, state, matched = self.step(state, index)
                total += log_prob
            return total, state, matched
        except ValueError:
            raise NceLmError(FOREIGN_STATE) from None

    def next_log_probs(self, states: Sequence[State]) -> Floats:
        is_fragment = [type(x) is str and x == FRAGMENT for x in states]
        own = [self.start if x else state for x, state in zip(is_fragment, states, strict=True)]
        try:
            rows = self.backend.next_log_probs(own) if own else np.zeros((0, len(self._vocabulary)))
        except (ValueError, TypeError, AttributeError):
            raise NceLmError(FOREIGN_STATE) from None
        if any(is_fragment):
            rows[is_fragment] = np.log(self._vocabulary.unigram())
        return np.ascontiguousarray(rows, np.float32)

    @cached_property
    def _score_first_tokens(self) -> FirstTokenScorer:
        return FirstTokenScorer(self._vocabulary, self._method)

    def _open_fragment(self, word: str | bytes | int) -> tuple[float, State, int]:
        """See `FragmentScorer`."""
        if not (ids := self.ids_of(word, True)):
            return 0.0, FRAGMENT, 1
        total = float(self._score_first_tokens(np.array(ids[:1], np.int32))[0])
        state = self.step(self.step(self.start, self._vocabulary.unk_id)[1], ids[0])[1]
        for index in ids[1:]:
            log_prob, state, _ = self.step(state, index)
            total += log_prob
        return total, state, 1

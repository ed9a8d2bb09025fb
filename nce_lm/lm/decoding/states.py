"""Scores a line one word at a time, as a decoder builds it.

A state stands for a history. It is an immutable value, so a decoder can keep one for each of its
hypotheses, and advance the same state by many different words. A backend steps by token id. This
module adds words that are given as text, words of several tokens, and fragments. A fragment is text
from the middle of a line, so its first token has no history, not even the start of a line.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.base.properties import cached_property
from nce_lm.io.cleaning import clean_string
from nce_lm.io.symbols import END, START
from nce_lm.lm.backends.base import FOREIGN_STATE, Backend, State
from nce_lm.lm.backends.compiled import CoreBackend
from nce_lm.lm.backends.log_z import choose_log_z, default_log_z
from nce_lm.lm.model import ScoringModel
from nce_lm.lm.scoring.fragments import FirstTokenScorer
from nce_lm.text.tokenizers import WhitespaceTokenizer

TokenIds = tuple[int, ...]

# The state before a fragment. The backends do not know it, so `Stepper` deals with it first.
FRAGMENT_START = "fragment"

# A decoder asks for the same words again and again, so the ids of this many are cached.
_MAX_CACHED_WORDS = 1 << 17
# A decoder also tries many misspelt words, and cleaning each is slow. A word of this form is
# already clean, so it skips that step.
_PLAIN_WORD = re.compile(r"[A-Za-z0-9'-]{1,40}")


class WordSplitter:
    """Finds the ids of the tokens that a word has when it stands in a line.

    `token_ids(word, opens_line)` is `_token_ids` with a cache.
    """

    def __init__(self, model: ScoringModel) -> None:
        self._tokenizer = model.tokenizer
        self._vocabulary = model.vocabulary
        # With `typed`, the invalid word 1.0 is not mistaken for the cached id 1.
        self.token_ids = lru_cache(_MAX_CACHED_WORDS, typed=True)(self._token_ids)

    def knows(self, word: str | bytes) -> bool:
        """Return whether the word has tokens, and all of them are in the vocabulary."""
        ids = self.token_ids(word, False)
        return bool(ids) and min(ids) >= 0 and self._vocabulary.unk_id not in ids

    def _token_ids(self, word: str | bytes | int, opens_line: bool) -> TokenIds:
        """Return the ids of a word's tokens, of which an unknown one is negative.

        `word` may also be several words with spaces between them, or one token's id. `opens_line`
        says whether it comes first in its line, where some tokenizers split it differently.
        """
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
        if isinstance(self._tokenizer, WhitespaceTokenizer) and _PLAIN_WORD.fullmatch(word):
            line = self._tokenizer.normalise_bytes(f"{word}\n".encode())
            return (self._vocabulary.core_lexicon.encode(line).item(0),)
        tokens = self._split(word, opens_line)
        return tuple(self._vocabulary.encode_for_scoring(tokens).tolist())

    def _split(self, text: str, opens_line: bool) -> list[str]:
        # Cleaning drops <s> and </s> from the ends of a line, but this text may be from the middle
        # of one. So it is cleaned between two dummy words.
        padded = clean_string(f"a {text} a".replace("\n", " "), "the word")
        words = self._tokenizer.remove_invisibles(padded).decode().split()[1:-1]
        if opens_line and words[:1] == [START]:
            del words[0]
        tokens: list[str] = []
        for position, word in enumerate(words):
            tokens += self._tokenizer.split_word(word, opens_line and position == 0)
        return tokens


class Stepper:
    """Advances a model's states. A line's steps add up to the score that `Scorer` gives it.

    Threads may share a stepper.

    Attributes:
        start_state: The state at the start of a line.
        step: The backend's `StepFunction`, which advances a state by one token's id.
        token_ids: `WordSplitter.token_ids`, which gives the ids of a word's tokens.
    """

    def __init__(self, backend: Backend, splitter: WordSplitter) -> None:
        if backend.model.config.text.reverse:
            raise NceLmError(
                f"{backend.model.source.path} reads each line from its end, so it cannot go on "
                "from the start of one. Score whole lines with it, or use a model that was trained "
                f"without {option('--reverse')}."
            )
        self.model = backend.model
        self.backend = backend.for_single_tokens  # On the CPU, since a GPU is slower at this.
        # ln Z is found, and an unknown word pays for its spelling, as by default in `Scorer`.
        self._log_z_method = choose_log_z(backend, default_log_z(self.model), oov_penalty=True)
        self.start_state = self.backend.start_state
        self.step = self.backend.step_function(self._log_z_method)
        self.token_ids = splitter.token_ids

    def advance(self, state: State, word: str | bytes | int) -> tuple[float, State, int]:
        """Return a word's natural log-probability, the state after it, and an n-gram's length.

        The n-gram is the longest counted one that ends with the word's last token.
        """
        try:
            # The core's states are bytes, which are slow to compare with a string.
            if type(state) is str and state == FRAGMENT_START:
                return self._begin_fragment(word)
            total = 0.0
            ngram_length = 1
            for token_id in self.token_ids(word, state == self.start_state):
                log_prob, state, ngram_length = self.step(state, token_id)
                total += log_prob
            return total, state, ngram_length
        except ValueError:
            raise NceLmError(FOREIGN_STATE) from None

    def make_core_stepper(self) -> core.WordStepper | None:
        """Return a quicker equivalent of `advance`, or None if the core does not run the model."""
        if not isinstance(self.backend, CoreBackend):
            return None
        return self.backend.make_word_stepper(self._log_z_method, self.token_ids, self.advance)

    def state_after(self, text: str) -> State:
        """Return the state after a line has begun with that text."""
        return self.advance(self.start_state, text)[1]

    def state_after_unk(self) -> State:
        """Return the state from which a fragment is read: that of a line that began with <unk>."""
        return self.step(self.start_state, self.model.vocabulary.unk_id)[1]

    def next_log_probs(self, states: Sequence[State]) -> Floats:
        """Return every token's exact natural log-probability after each state: [states, tokens]."""
        vocabulary = self.model.vocabulary
        if not states:
            return np.zeros((0, len(vocabulary)), np.float32)
        # The backend does not know FRAGMENT_START, so it is given a stand-in for those rows.
        backend_states = list(states)
        fragment_rows = []
        for row, state in enumerate(states):
            if type(state) is str and state == FRAGMENT_START:
                backend_states[row] = self.start_state
                fragment_rows.append(row)
        try:
            log_probs = self.backend.next_log_probs(backend_states)
        except (ValueError, TypeError, AttributeError):
            raise NceLmError(FOREIGN_STATE) from None
        if fragment_rows:
            log_probs[fragment_rows] = np.log(vocabulary.unigram())
        return np.ascontiguousarray(log_probs, np.float32)

    @cached_property
    def _score_first_tokens(self) -> FirstTokenScorer:
        return FirstTokenScorer(self.model.vocabulary, self._log_z_method)

    def _begin_fragment(self, word: str | bytes | int) -> tuple[float, State, int]:
        """Advance by the first word of a fragment, as `FragmentScorer` would score it.

        Its first token is scored by frequency alone, and the model reads that token after <unk>.
        The n-gram's length is given as 1, however many tokens the word has.
        """
        ids = self.token_ids(word, True)
        if not ids:
            return 0.0, FRAGMENT_START, 1
        total = float(self._score_first_tokens(np.array(ids[:1], np.int32))[0])
        _, state, _ = self.step(self.state_after_unk(), ids[0])
        for token_id in ids[1:]:
            log_prob, state, _ = self.step(state, token_id)
            total += log_prob
        return total, state, 1

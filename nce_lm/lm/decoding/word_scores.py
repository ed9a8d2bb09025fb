"""Turns the scores of a text's subwords into the scores of its whole words.

`word_boundaries.py` has the formula.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from nce_lm.lm.backends.base import State
from nce_lm.lm.decoding.states import Stepper
from nce_lm.lm.decoding.word_boundaries import WordBoundaries
from nce_lm.text.vocabulary import OUT_OF_VOCABULARY

# A token's text, its id and its natural log-probability. A whole word takes the same form. It is a
# plain tuple for speed, since one is made for every token of a text.
Token = tuple[str, int, float]
# The stretches of a text between spaces, each with its tokens. Each line's </s> is among them.
TokenisedWords = Iterable[tuple[str, Sequence[Token]]]

# Each word needs a sum over the whole vocabulary, and this many go to the backend together.
_BATCH_WORDS = 128


class WordScorer:
    """Scores whole words. Without `has_line_start`, each line is a fragment (see `states`)."""

    def __init__(self, stepper: Stepper, has_line_start: bool) -> None:
        self._stepper = stepper
        self._boundaries = WordBoundaries(stepper.model)
        # A word has ended if the next token starts one.
        self._end_log_probs = stepper.backend.next_set_function(self._boundaries.starts_word)
        # Single items of a list are quicker to read than those of an array.
        self._ends_word: list[bool] = self._boundaries.ends_word.tolist()
        self._starts_unspaced: list[bool] = self._boundaries.starts_unspaced.tolist()
        self._first_state = stepper.start_state if has_line_start else stepper.state_after_unk()

    def score_words(self, words: TokenisedWords) -> Iterator[Token]:
        """Yield the words of one text, each with its log-probability as a whole word."""
        words_with_states = self._read_words(words)
        previous_end_log_prob = 0.0
        while batch := list(islice(words_with_states, _BATCH_WORDS)):
            states = [state for _, state in batch if state is not None]
            end_log_probs = iter(self._end_log_probs(states).tolist() if states else ())
            for (word, word_id, log_prob), state in batch:
                end_log_prob = 0.0 if state is None else next(end_log_probs)
                yield word, word_id, log_prob + end_log_prob - previous_end_log_prob
                previous_end_log_prob = end_log_prob

    def _read_words(self, words: TokenisedWords) -> Iterator[tuple[Token, State | None]]:
        """Yield each word, with the sum of its tokens' scores, and the model's state after it.

        The state is None if the word is certain to have ended. In a script without spaces, one
        stretch between spaces gives several words.
        """
        step = self._stepper.step
        unk_id = self._stepper.model.vocabulary.unk_id
        end_id = self._stepper.model.vocabulary.end_id
        state = self._first_state
        state_after_word = None
        for text, tokens in words:
            if len(tokens) == 1:  # Most words are one token, and take this quicker way.
                _, token_id, log_prob = tokens[0]
                if token_id >= 0 and not self._ends_word[token_id]:
                    state = step(state, token_id)[1]
                    state_after_word = state
                    yield (text, token_id, log_prob), state
                    continue
            if not tokens:
                # The tokenizer dropped it. With the previous word's state, the two P(end) terms
                # cancel, and its score is 0.
                yield merge_tokens(text, tokens), state_after_word
            ids = [unk_id if token_id < 0 else token_id for _, token_id, _ in tokens]
            word_start = 0
            for word_stop, token_id in enumerate(ids, start=1):  # The index after this token.
                is_line_end = token_id == end_id
                state = self._first_state if is_line_end else step(state, token_id)[1]
                if self._ends_word[token_id]:
                    state_after_word = None
                elif word_stop == len(ids) or self._is_unspaced_boundary(token_id, ids[word_stop]):
                    state_after_word = state
                else:
                    continue  # The word goes on.
                word_tokens = tokens[word_start:word_stop]
                word = text if len(word_tokens) == len(tokens) else self._join(word_tokens)
                yield merge_tokens(word, word_tokens), state_after_word
                word_start = word_stop

    def _is_unspaced_boundary(self, token_id: int, next_id: int) -> bool:
        """Return whether a script without spaces starts a new word between those tokens."""
        return self._starts_unspaced[next_id] and not self._boundaries.is_space[token_id]

    def _join(self, tokens: Sequence[Token]) -> str:
        return self._stepper.model.tokenizer.join([text for text, _, _ in tokens])


def merge_tokens(word: str, tokens: Sequence[Token]) -> Token:
    """Return a word as one `Token`, with the sum of its tokens' log-probabilities.

    Its id is the lowest of theirs, so it is negative if any of them is unknown.
    """
    if len(tokens) == 1:  # Most words are one token.
        _, token_id, log_prob = tokens[0]
        return word, token_id, log_prob
    lowest_id = min((token_id for _, token_id, _ in tokens), default=OUT_OF_VOCABULARY)
    return word, lowest_id, sum(log_prob for _, _, log_prob in tokens)

"""Finds the likeliest words after the start of a line, with their exact probabilities.

Here a word is whatever stands between spaces, or </s> or <unk>. If the model's tokens are words,
they need only be sorted. Subwords need a search, which scores a word as `word_boundaries.py` says.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from nce_lm.base.errors import log
from nce_lm.base.properties import cached_property
from nce_lm.lm.backends.base import State
from nce_lm.lm.decoding.search import BestFirstSearch, cheapest_first, top_indices
from nce_lm.lm.decoding.states import Stepper, TokenIds
from nce_lm.lm.decoding.word_boundaries import WordBoundaries
from nce_lm.text.vocabulary import MAX_WORD_LENGTH

# The search gives up after this many prefixes without a word, so that it always ends in good time.
_PATIENCE = 5000


class NextWordRanker:
    """Does the work of `Model.next_words`."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper

    def likeliest(self, line_start: str, count: int) -> list[tuple[str, float]]:
        """Return up to `count` words with their probabilities, likeliest first."""
        stepper = self._stepper
        state = stepper.state_after(line_start)
        if stepper.model.tokenizer.has_word_tokens:
            words = stepper.model.vocabulary.words
            log_probs = stepper.backend.next_log_probs([state])[0]
            best_ids = top_indices(log_probs, count).tolist()
            return [(words[word_id], math.exp(log_probs[word_id])) for word_id in best_ids]
        search = _SubwordSearch(stepper, self._boundaries, stepper.token_ids(line_start, True))
        return list(islice(search.words(state), count))

    @cached_property
    def _boundaries(self) -> WordBoundaries:
        return WordBoundaries(self._stepper.model)


class _SubwordSearch:
    """One search for the words that follow `history`, which is the line's tokens so far."""

    def __init__(self, stepper: Stepper, boundaries: WordBoundaries, history: TokenIds) -> None:
        self._stepper = stepper
        self._vocabulary = stepper.model.vocabulary
        self._boundaries = boundaries
        self._search = BestFirstSearch()
        self._opens_line = not history
        self._follows_unspaced = False
        if history and history[-1] >= 0:
            self._follows_unspaced = bool(boundaries.ends_word[history[-1]])

    def words(self, state: State) -> Iterator[tuple[str, float]]:
        """Yield words with their probabilities, likeliest first. `state` follows the history."""
        log_probs = self._stepper.backend.next_log_probs([state])[0]
        if self._opens_line or self._follows_unspaced:
            # No earlier word is waiting to be ended, so any token may come.
            first_ids = np.arange(len(log_probs))
            start_cost = 0.0
        else:
            # A word's probability is divided by P(end | history). So every cost includes the
            # logarithm of that, which is negative.
            first_ids = np.flatnonzero(self._boundaries.starts_word)
            start_cost = self._boundaries.end_log_prob(log_probs)
        extensions = cheapest_first(start_cost, log_probs, first_ids)
        self._search.add_extensions(self._visit, state, (), extensions)
        yield from self._search.words(_PATIENCE)
        if not self._search.is_exhausted:
            log.warning("the next word is too uncertain to rank more whole words from subwords.")

    def _visit(self, cost: float, state_before_last: State, ids: TokenIds) -> None:
        """Add to the search the word that a prefix spells, and the tokens that may continue it."""
        vocabulary = self._vocabulary
        last_id = ids[-1]
        if last_id in (vocabulary.end_id, vocabulary.unk_id):
            # Such a token is a word by itself, provided that the corpus had it.
            if len(ids) == 1 and vocabulary.counts[last_id]:
                self._search.add_word(cost, vocabulary.words[last_id])
            return

        end_log_prob = 0.0
        if not self._boundaries.ends_word[last_id] and len(ids) < MAX_WORD_LENGTH:
            state = self._stepper.step(state_before_last, last_id)[1]
            log_probs = self._stepper.backend.next_log_probs([state])[0]
            end_log_prob = self._boundaries.end_log_prob(log_probs)
            continues_word = ~self._boundaries.starts_word
            if self._boundaries.is_space[last_id]:
                continues_word |= self._boundaries.starts_unspaced
            extensions = cheapest_first(cost, log_probs, np.flatnonzero(continues_word))
            self._search.add_extensions(self._visit, state, ids, extensions)

        word = self._stepper.model.tokenizer.join([vocabulary.words[token_id] for token_id in ids])
        if self._can_occur(word, ids):
            self._search.add_word(cost - end_log_prob, word)

    def _can_occur(self, word: str, ids: TokenIds) -> bool:
        """Return whether a text could have that word as those tokens.

        Many sequences of subwords spell the same word, but the tokenizer only ever makes one. That
        cannot be checked for a word with no space before it, which need only be whole characters.
        """
        if self._follows_unspaced or self._boundaries.starts_unspaced[ids[0]]:
            return "\ufffd" not in word
        return self._stepper.token_ids(word, self._opens_line) == ids

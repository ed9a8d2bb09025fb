"""The probabilities of whole words, where a model's tokens are parts of them.

A word is its tokens, and then any token that ends it. The word before has already paid for being
ended, so that is given back (Pimentel and Meister, 2024). In a script without spaces, each token
is a word.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans
from nce_lm.base.errors import log
from nce_lm.base.properties import cached_property
from nce_lm.lm.backends.base import State
from nce_lm.lm.decoding.search import Search, best_of, choices_of
from nce_lm.lm.decoding.states import Stepper
from nce_lm.text.tokenizers import UNSPACED_CHARACTER
from nce_lm.text.vocabulary import MAX_WORD_LENGTH, OUT_OF_VOCABULARY

Token = tuple[str, int, float]  # with its id and its log-probability

_MOST_PREFIXES = 5000  # that are tried for each whole word
_WORDS_AT_ONCE = 64


class _Edges(NamedTuple):
    """For each token."""

    opens: Booleans  # the word before it is whole
    opens_unspaced: Booleans  # even with no space
    closes: Booleans  # its own word is whole
    is_blank: Booleans  # a space alone, so its word is still to come


class Words:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, run = stepper, stepper.model
        self._tokenizer, self._vocabulary = run.tokenizer, run.vocabulary

    def likeliest(self, prefix: str, count: int) -> list[tuple[str, float]]:
        state = self._stepper.advance(self._stepper.start, prefix)[1]
        if self._tokenizer.has_word_tokens:
            log_probs = self._stepper.backend.next_log_probs([state])[0]
            ranked = best_of(log_probs, count).tolist()
            return [(self._vocabulary.words[x], math.exp(log_probs[x])) for x in ranked]
        return list(islice(self._searched(state, self._stepper.ids_of(prefix, True)), count))

    def scored(self, words: Iterable[tuple[str, Sequence[Token]]], opens: bool) -> Iterator[Token]:
        """Of a record's words between spaces, each with its tokens, and with their end marks.
        Unless it `opens`, each line is a fragment.
        """
        walk, before = self._walked(words, opens), 0.0
        while some := [*islice(walk, _WORDS_AT_ONCE)]:
            states = [state for _, state in some if state is not None]
            rows = self._stepper.backend.next_log_probs(states) if states else ()
            endings = map(self._ending, rows)
            for (word, index, log_prob), state in some:
                ending = 0.0 if state is None else next(endings)
                yield word, index, log_prob + ending - before
                before = ending

    def _walked(
        self, words: Iterable[tuple[str, Sequence[Token]]], opens: bool
    ) -> Iterator[tuple[Token, State]]:
        """Each with the state after it, or None if it is sure to have ended."""
        step, vocabulary, edges = self._stepper.step, self._vocabulary, self._edges
        first = self._stepper.start if opens else step(self._stepper.start, vocabulary.unk_id)[1]
        state, pending, part = first, None, list[Token]()
        for word, tokens in words:
            if not tokens:
                yield joined(word, tokens), pending
            ids = [vocabulary.unk_id if index < 0 else index for _, index, _ in tokens]
            for at, (token, index) in enumerate(zip(tokens, ids, strict=True), 1):
                state = first if index == vocabulary.end_id else step(state, index)[1]
                part.append(token)
                is_cut = at == len(ids) or edges.opens_unspaced[ids[at]] > edges.is_blank[index]
                if is_cut or edges.closes[index]:
                    own = len(part) == len(ids)
                    text = word if own else self._tokenizer.join([x for x, _, _ in part])
                    yield joined(text, part), (pending := None if edges.closes[index] else state)
                    part = []

    def _ending(self, log_probs: NDArray[np.floating]) -> float:
        return math.log(np.exp(log_probs[self._edges.opens], dtype=np.float64).sum())

    def _searched(self, state: State, prefix: Sequence[int]) -> Iterator[tuple[str, float]]:
        """From the likeliest, by a best-first search through the subwords."""
        vocabulary, stepper, edges = self._vocabulary, self._stepper, self._edges
        marks, search = [vocabulary.end_id, vocabulary.unk_id], Search()
        is_unspaced = bool(prefix) and prefix[-1] >= 0 and edges.closes[prefix[-1]]

        def visit(cost: float, before: State, ids: tuple[int, ...]) -> None:
            if (last := ids[-1]) in marks:
                if len(ids) == 1 and vocabulary.counts[last]:
                    search.found(cost, vocabulary.words[last])
                return
            word, ending = self._tokenizer.join([vocabulary.words[index] for index in ids]), 0.0
            if not edges.closes[last] and len(ids) < MAX_WORD_LENGTH:
                state = stepper.step(before, last)[1]
                ending = self._ending(log_probs := stepper.backend.next_log_probs([state])[0])
                inside = ~edges.opens | (edges.opens_unspaced & edges.is_blank[last])
                search.offer(visit, state, ids, choices_of(cost, log_probs, np.flatnonzero(inside)))
            # Text never has another spelling of it.
            is_run_on = is_unspaced or edges.opens_unspaced[ids[0]]
            if ("\ufffd" not in word) if is_run_on else stepper.ids_of(word, not prefix) == ids:
                search.found(cost - ending, word)

        log_probs, is_whole = stepper.backend.next_log_probs([state])[0], is_unspaced or not prefix
        paid = 0 if is_whole else self._ending(log_probs)
        first_tokens = np.flatnonzero(edges.opens | is_whole)
        search.offer(visit, state, (), choices_of(paid, log_probs, first_tokens))
        yield from search.words(_MOST_PREFIXES)
        if search.queue:
            log.warning("the next word is too uncertain to rank more whole words from subwords.")

    @cached_property
    def _edges(self) -> _Edges:
        vocabulary, is_unspaced = self._vocabulary, regex.compile(UNSPACED_CHARACTER).match
        tails = self._tokenizer.appended_texts(vocabulary.words)
        tails[vocabulary.end_id] = tails[vocabulary.unk_id] = " mark"
        unspaced, closes = (np.array([bool(is_unspaced(x[at:])) for x in tails]) for at in (0, -1))
        closes[vocabulary.end_id] = True
        opens = unspaced | [x[:1] == " " for x in tails]
        return _Edges(opens, unspaced, closes, np.array([x.isspace() for x in tails]))


def joined(word: str, tokens: Sequence[Token]) -> Token:
    """It has the lowest id of its tokens, and so is unknown if any of them is."""
    return word, min((x[1] for x in tokens), default=OUT_OF_VOCABULARY), sum(x[2] for x in tokens)

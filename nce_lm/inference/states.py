"""A line a word at a time, as a decoder builds it, and the likeliest words to come next."""

import heapq
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from nce_lm.corpus.tokenizers import Whitespace
from nce_lm.corpus.vocabulary import MAX_WORD_LENGTH
from nce_lm.errors import NceLmError, log
from nce_lm.inference.backend import FOREIGN_STATE, State
from nce_lm.inference.scoring import Engine
from nce_lm.sources.clean import END, START
from nce_lm.sources.cleaning import clean_string
from nce_lm.storage.run import Run
from nce_lm.workers import cached_property

# The state before a fragment, which has no history at all.
FRAGMENT = "fragment"

_REMEMBERED_WORDS = 1 << 17
_MOST_PREFIXES = 5000  # that are tried for each whole word


class Speller:
    """A word's tokens, as it would have them in a line."""

    def __init__(self, run: Run) -> None:
        self._tokenizer, self._vocabulary = run.tokenizer, run.vocabulary
        self.ids_of = lru_cache(_REMEMBERED_WORDS)(self._number)

    def knows(self, word: str | bytes) -> bool:
        ids = self.ids_of(word, False)
        return bool(ids) and min(ids) >= 0 and self._vocabulary.unk_id not in ids

    def _number(self, word: str | bytes, opens_line: bool) -> tuple[int, ...]:
        if isinstance(word, bytes):
            word = word.decode(errors="replace")
        if not isinstance(word, str):
            raise TypeError(f"a word is a string, not a {type(word).__name__}.")
        if word == END:
            return (self._vocabulary.end_id,)
        # Beside another word, since a line's own marks are dropped from its ends.
        text = clean_string(f"a {word} a".replace("\n", " "), "the word")
        words = self._tokenizer.visible(text).decode().split()[1:-1]
        opening = opens_line and words[:1] == [START]
        split = self._tokenizer.split_word
        tokens = [
            x for at, w in enumerate(words[opening:]) for x in split(w, opens_line and not at)
        ]
        return tuple(self._vocabulary.scoring_ids_of(tokens).tolist())


class Stepper:
    """Its scores are those that `Scorer` gives the whole line. Threads may share it."""

    def __init__(self, engine: Engine, speller: Speller) -> None:
        if engine.run.config.text.reverse:
            raise NceLmError(
                f"{engine.run.path} reads each line from its end, so it cannot go on from the "
                "start of one. Score whole lines with it, or use a model without --reverse."
            )
        self._engine, self._backend = engine, engine.stepping_backend
        self._method = engine.method(engine.default_log_z, oov_penalty=True)
        self._tokenizer, self._vocabulary = engine.run.tokenizer, engine.run.vocabulary
        self.start, self._step = self._backend.start, self._backend.stepper(self._method)
        self._ids_of = speller.ids_of
        self._known: dict[str | bytes, int] = {}  # words that need no spelling
        if isinstance(self._tokenizer, Whitespace):
            fold, words = self._tokenizer.fold_case, enumerate(self._vocabulary.words)
            self._known = {word: index for index, word in words if fold(word) == word}

    def advance(self, state: State, word: str | bytes) -> tuple[float, State, int]:
        """As a backend's `Step`, for all the word's tokens."""
        try:
            if type(state) is str and state == FRAGMENT:  # bytes are slow to differ from a string
                return self._open_fragment(word)
            if (known := self._known.get(word)) is not None:
                return self._step(state, known)
            total, matched = 0.0, 1
            for index in self._ids_of(word, state == self.start):
                log_prob, state, matched = self._step(state, index)
                total += log_prob
            return total, state, matched
        except ValueError:
            raise NceLmError(FOREIGN_STATE) from None

    def next_words(self, prefix: str, count: int) -> list[tuple[str, float]]:
        state = self.advance(self.start, prefix)[1]
        if self._tokenizer.gives_words:
            log_probs = self._backend.next_log_probs(state)
            ranked = _best(log_probs, count).tolist()
            return [(self._vocabulary.words[x], math.exp(log_probs[x])) for x in ranked]
        return list(islice(self._whole_words(state), count))

    def _open_fragment(self, word: str | bytes) -> tuple[float, State, int]:
        """See `Scorer._of_fragments`."""
        if not (ids := self._ids_of(word, True)):
            return 0.0, FRAGMENT, 1
        total = float(self._engine.first_log_probs(np.array(ids[:1], np.int32), self._method)[0])
        state = self._step(self._step(self.start, self._vocabulary.unk_id)[1], ids[0])[1]
        for index in ids[1:]:
            log_prob, state, _ = self._step(state, index)
            total += log_prob
        return total, state, 1

    def _whole_words(self, state: State) -> Iterator[tuple[str, float]]:
        """From the likeliest, by a best-first search through the subwords. A word's probability
        is that of its tokens, and then of any token that ends it.
        """
        vocabulary, opens, ends_word = self._vocabulary, state == self.start, self._ends_word
        marks, ties = [vocabulary.end_id, vocabulary.unk_id], count()
        # A cost, a tie-break, and either a word or the way to the next-best token of a prefix.
        queue: list[tuple[float, int, str | tuple[State, tuple[int, ...], _Choices]]] = []

        def offer(before: State, ids: tuple[int, ...], choices: _Choices) -> None:
            if choice := next(choices, None):
                heapq.heappush(queue, (choice[0], next(ties), (before, (*ids, choice[1]), choices)))

        log_probs = self._backend.next_log_probs(state)
        offer(state, (), _choices(0, log_probs, ends_word | opens))
        tried = 0
        while queue and (tried := tried + 1) < _MOST_PREFIXES:
            cost, _, entry = heapq.heappop(queue)
            if isinstance(entry, str):
                tried = 0
                yield entry, math.exp(-cost)
                continue
            before, ids, choices = entry
            offer(before, ids[:-1], choices)
            if ids[-1] in marks:
                heapq.heappush(queue, (cost, next(ties), vocabulary.words[ids[-1]]))
                continue
            state = self._step(before, ids[-1])[1]
            log_probs = self._backend.next_log_probs(state)
            word = self._tokenizer.join([vocabulary.words[index] for index in ids])
            if word and self._ids_of(word, opens) == ids:  # text never has another spelling
                ending = math.log(np.exp(log_probs[ends_word], dtype=np.float64).sum())
                heapq.heappush(queue, (cost - ending, next(ties), word))
            if len(ids) < MAX_WORD_LENGTH:
                offer(state, ids, _choices(cost, log_probs, ~ends_word))
        if queue:
            log.warning("the next word is too uncertain to rank more whole words from subwords.")

    @cached_property
    def _ends_word(self) -> NDArray[np.bool_]:
        """For each token, whether the word before it is whole."""
        tokenizer, vocabulary = self._tokenizer, self._vocabulary
        marks = END, vocabulary.unk
        seen = (x for x in vocabulary.words if x not in marks and tokenizer.join([x]).isalnum())
        before = next(seen, vocabulary.words[0])
        ends = [x in marks or tokenizer.puts_space_between(before, x) for x in vocabulary.words]
        return np.array(ends)


# Costs, from the lowest, with their tokens.
_Choices = Iterator[tuple[float, int]]


def _choices(cost: float, log_probs: NDArray[np.floating], allowed: NDArray[np.bool_]) -> _Choices:
    """Most prefixes need only their first few, so the rest are sorted late."""
    ids, done = np.flatnonzero(allowed), 0
    while done < len(ids):
        best = ids[_best(log_probs[ids], 16 + 8 * done)[done:]]
        yield from zip((cost - log_probs[best].astype(float)).tolist(), best.tolist(), strict=True)
        done += len(best)


def _best(values: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """The places of the highest, from the highest. Of equal ones, the first."""
    if not count:
        return np.zeros(0, np.intp)
    rank = max(len(values) - count, 0)
    places = np.flatnonzero(values >= np.partition(values, rank)[rank])
    return places[np.argsort(-values[places], kind="stable")[:count]]

"""Word vectors in memory, and the nearest words to a word or to a sum of words."""

import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Protocol

import numpy as np

from nce_lm.base.arrays import Array, Floats, Indices, Integers
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.workers import cached_property
from nce_lm.io.normalising import plain_spelling, with_other_apostrophes
from nce_lm.io.symbols import SPACE
from nce_lm.text.tokenizers import Phrased, Tokenizer
from nce_lm.vectors.subwords import Bags

Query = list[tuple[int, str]]  # signs and words

_SIGNS = {"+": 1, "-": -1, "−": -1}
_SMOOTHING = 1e-3  # the frequency at which a word has half its weight in a sentence
_LIKELY_TOP_COUNT = 10**8
_MOST_COMPARED = 100_000  # words, for a suggestion


class UnknownWord(NceLmError, KeyError):
    """Its advice is slow to work out, and a program that catches it never asks."""

    def __init__(self, word: str, advise: Callable[[], str] = str) -> None:
        super().__init__(word)
        self._advise = advise

    def __str__(self) -> str:
        return f"{self.args[0]!r} is not in the vocabulary. {self._advise()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return UnknownWord, self.args


class Ngrams(Protocol):
    @property
    def lengths(self) -> range: ...
    def rows_of(self, words: Sequence[str]) -> tuple[Indices, Array]: ...


@dataclass(frozen=True)
class Spelling:
    """Vectors for words that were never seen, from their character n-grams."""

    ngrams: Ngrams
    table: Floats
    centre: Floats | float = 0.0
    scale: float = 1.0

    def guess(self, words: Sequence[str]) -> Floats:
        """Zeros where the spelling tells nothing."""
        means = Bags.of(*self.ngrams.rows_of(words), len(words), False).means(self.table)
        return np.where(means.any(1, keepdims=True), (means - self.centre) * self.scale, means)


@dataclass(frozen=True)
class WordVectors:
    words: list[str]  # by falling frequency
    matrix: Floats
    known_counts: Integers | None = None
    tokenizer: Tokenizer | None = None  # a run's
    spelling: Spelling | None = None

    @cached_property
    def counts(self) -> Integers:
        """A file has none, so they are guessed by Zipf's law."""
        if self.known_counts is None:
            return _LIKELY_TOP_COUNT // np.arange(1, len(self.words) + 1)
        return self.known_counts

    def normalised(self, word: str) -> str:
        return self.tokenizer.spelling_of(word) if self.tokenizer else plain_spelling(word) or word

    def find(self, word: str) -> int | None:
        """A phrase may have spaces where it is stored with _ or ▁."""
        if word in self._rows and not self.tokenizer:
            return self._rows[word]
        word = self.normalised(word)
        spellings = [word, *(joint.join(word.split()) for joint in ("_", SPACE))]
        if not self.tokenizer or self.tokenizer.config.normalise:
            spellings += with_other_apostrophes(word)
        return next((self._rows[x] for x in spellings if x in self._rows), None)

    def vector(self, word: str) -> Floats:
        if (row := self.find(word)) is not None:
            return np.asarray(self.matrix[row])
        if (guess := self._guesses([self.normalised(word)])).any():
            return np.asarray(guess[0])
        raise UnknownWord(word, partial(_suggestion, word, self))

    def chosen(self, words: Sequence[str]) -> tuple["WordVectors", list[str]]:
        """Only those words, with any that were guessed last; and those that have no vector."""
        places = {self.normalised(word): self.find(word) for word in words}
        rows = sorted({row for row in places.values() if row is not None})
        unseen = np.array([word for word, row in places.items() if row is None], object)
        guessed = (guesses := self._guesses(unseen.tolist())).any(1)
        found = [self.words[row] for row in rows] + unseen[guessed].tolist()
        matrix = np.concatenate([self.matrix[rows], guesses[guessed]])
        counts = np.append(self.counts[rows], np.ones(guessed.sum(), np.int64))
        return WordVectors(found, matrix, counts, None, self.spelling), unseen[~guessed].tolist()

    def embed(self, sentences: Sequence[list[str]]) -> Floats:
        """Arora et al.'s smooth inverse frequency. The direction that is taken out is that of the
        mean sentence, so that no sentence's vector depends on the others.
        """
        tokens = [token for sentence in sentences for token in sentence]
        owners = np.arange(len(sentences)).repeat([*map(len, sentences)])
        numbers = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
        rows = np.array([self._row_in_text(token) for token in numbers], np.intp)
        table = self.matrix[rows] * self._weights[rows, None]
        table[rows < 0] = self._guesses([*compress(numbers, rows < 0)])
        places = np.where(table.any(1), np.arange(len(table)), -1)[[numbers[x] for x in tokens]]
        means = Bags.of(owners, places, len(sentences), False).means(table)
        means -= np.outer(means @ self._common, self._common)
        return means

    @cached_property
    def lengths(self) -> Floats:
        return norms(self.matrix)

    def _row_in_text(self, token: str) -> int:
        """A file does not say whether its text was in lower case."""
        if (row := self._rows.get(token)) is None and (row := self.find(token)) is None:
            return -1 if self.tokenizer else self._rows.get(token.lower(), -1)
        return row

    def _guesses(self, words: list[str]) -> Floats:
        if self.spelling:
            return self.spelling.guess(["_".join(word.split()) for word in words])
        return np.zeros((len(words), self.matrix.shape[1]), np.float32)

    @cached_property
    def _weights(self) -> Floats:
        weights = _SMOOTHING / (_SMOOTHING + self.counts / max(self.counts.sum(), 1))
        return np.asarray(weights, np.float32)

    @cached_property
    def _common(self) -> Floats:
        shares = (self.counts * self._weights).astype(np.float32)
        return np.asarray(unit(shares[None] @ self.matrix)[0])

    @cached_property
    def _rows(self) -> dict[str, int]:
        rows = dict(zip(self.words, range(len(self.words)), strict=True))
        for row, word in enumerate(self.words):
            if not word.isascii():
                rows.setdefault(plain_spelling(word) or word, row)
        return rows


def norms(matrix: Floats) -> Floats:
    """Of the rows, for dividing by: a row of zeros is then unlike everything."""
    squares = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)
    return np.where(squares > 0, np.sqrt(squares), 1).astype(np.float32)


def unit(matrix: Floats) -> Floats:
    return matrix / norms(matrix)[:, None]


def parse_queries(arguments: Sequence[str], vectors: WordVectors) -> list[Query]:
    """Words that no sign joins are separate queries. A sign alone is a word like any other."""
    tokens: list[str] = []
    for token in _phrases_in(arguments, vectors):
        if vectors.find(token) is None:
            token = unicodedata.normalize("NFC", token)
        # A hyphen alone is more likely part of a word.
        is_sum = "+" in token.rstrip("+") or (tokens and token.startswith("-"))
        if is_sum and vectors.find(token) is None:
            tokens += filter(None, re.split("([-+])", token))
        else:
            tokens.append(token)
    queries: list[Query] = []
    rest = iter(tokens)
    for token in rest:
        if token not in _SIGNS or not queries:
            queries.append([(1, token)])
        elif word := next(rest, None):
            queries[-1].append((_SIGNS[token], word))
        else:
            raise ConfigError(f"{token} needs a word after it, as in: king - man + woman")
    if not queries:
        raise ConfigError("the word is empty. Is a shell variable unset?")
    return queries


def _phrases_in(arguments: Sequence[str], vectors: WordVectors) -> list[str]:
    """A known phrase stays whole, and a run joins words as it did in its text."""
    words = [
        word
        for argument in arguments
        for word in ([argument.strip()] if vectors.find(argument) is not None else argument.split())
    ]
    if isinstance(vectors.tokenizer, Phrased):
        return vectors.tokenizer.joined(map(vectors.normalised, words))
    return words


def describe_query(query: Query) -> str:
    return " ".join(f"{'+' if sign > 0 else '-'} {word}" for sign, word in query)[2:]


def nearest(
    vectors: WordVectors, query: Sequence[tuple[int, str | Floats]], count: int
) -> list[tuple[str, float]]:
    """By cosine with the sum of the unit vectors. Its words are left out. Nothing is near zero."""
    target = np.zeros((1, vectors.matrix.shape[1]), np.float32)
    given = []
    for sign, word in query:
        if not isinstance(word, str):
            target += sign * unit(word[None])
            continue
        target += sign * unit(vectors.vector(word)[None])
        if (row := vectors.find(word)) is None:
            log.info(f"{word!r} is not in the vocabulary, so its vector is from its spelling.")
        else:
            given.append(row)
    if not (target.any() or given):
        return []
    cosines = vectors.matrix @ unit(target)[0] / vectors.lengths
    wanted = min(count + len(given), len(cosines))
    rows = np.flatnonzero(cosines >= np.partition(cosines, -wanted)[-wanted])
    rows = rows[np.argsort(-cosines[rows], kind="stable")][:wanted].tolist()
    return [(vectors.words[row], float(cosines[row])) for row in rows if row not in given][:count]


def _suggestion(word: str, vectors: WordVectors) -> str:
    close = [other for other in vectors.words if other.lower() == word.lower()]
    rank = {other: row for row, other in enumerate(vectors.words[:_MOST_COMPARED], 1)}

    def unlikeliness(other: str) -> float:
        """A slip is more often of a frequent word."""
        return 0.04 * math.log(rank[other]) - difflib.SequenceMatcher(None, word, other).ratio()

    close += sorted(difflib.get_close_matches(word, rank, 50, 0.7), key=unlikeliness)
    if close:
        return f"Did you mean {' or '.join(map(repr, list(dict.fromkeys(close))[:3]))}?"
    if vectors.spelling:
        return "None of its character n-grams is known either. Train on text that has some."
    return "Vectors trained with subwords, or a lower minimum count, know more words."

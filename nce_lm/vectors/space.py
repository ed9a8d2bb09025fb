"""Word vectors in memory, and the nearest words to a word or to a sum of words."""

import difflib
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nce_lm.errors import ConfigError, NceLmError, log
from nce_lm.workers import cached_property

Matrix = NDArray[np.float32]
Query = list[tuple[int, str]]  # signs and words

_SIGNS = {"+": 1, "-": -1, "−": -1}


@dataclass(frozen=True)
class WordVectors:
    words: list[str]  # by falling frequency
    matrix: Matrix
    fold_case: Callable[[str], str] = str
    # Vectors for words that it lacks, from their spelling; zeros where that tells nothing.
    guess: Callable[[Sequence[str]], Matrix] | None = None

    def find(self, word: str) -> int | None:
        return self._rows.get(self.fold_case(word))

    def chosen(self, words: Sequence[str]) -> tuple["WordVectors", list[str]]:
        """Only those words, with any that were guessed last; and those that have no vector."""
        words = list(dict.fromkeys(map(self.fold_case, words)))
        rows = sorted(self._rows[word] for word in words if word in self._rows)
        unseen = np.array([word for word in words if word not in self._rows], object)
        guesses = np.zeros((len(unseen), self.matrix.shape[1]), np.float32)
        if self.guess:
            guesses = self.guess(unseen.tolist())
        guessed = guesses.any(1)
        found = [self.words[row] for row in rows] + unseen[guessed].tolist()
        matrix = np.concatenate([self.matrix[rows], guesses[guessed]])
        return WordVectors(found, matrix), unseen[~guessed].tolist()

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self.words)}


def norms(matrix: Matrix) -> Matrix:
    """Of the rows, for dividing by: a row of zeros is then unlike everything."""
    squares = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)
    return np.where(squares > 0, np.sqrt(squares), 1).astype(np.float32)


def unit(matrix: Matrix) -> Matrix:
    return matrix / norms(matrix)[:, None]


def parse_queries(arguments: Sequence[str], vectors: WordVectors) -> list[Query]:
    """Words that no sign joins are separate queries. A sign alone is a word like any other."""
    tokens: list[str] = []
    for token in " ".join(arguments).split():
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


def describe_query(query: Query) -> str:
    return " ".join(f"{'+' if sign > 0 else '-'} {word}" for sign, word in query)[2:]


def nearest(vectors: WordVectors, query: Query, count: int) -> list[tuple[str, float]]:
    """By cosine with the sum of the words' unit vectors. Those words are left out."""
    target = np.zeros((1, vectors.matrix.shape[1]), np.float32)
    given = []
    for sign, word in query:
        chosen, missing = vectors.chosen([word])
        if missing:
            raise NceLmError(f"{word!r} is not in the vocabulary. {_suggestion(word, vectors)}")
        if (row := vectors.find(word)) is None:
            log.info(f"{word!r} is not in the vocabulary, so its vector is from its spelling.")
        else:
            given.append(row)
        target += sign * unit(chosen.matrix)
    cosines = vectors.matrix @ unit(target)[0] / norms(vectors.matrix)
    rows = np.argsort(-cosines, kind="stable")[: count + len(given)].tolist()
    return [(vectors.words[row], float(cosines[row])) for row in rows if row not in given][:count]


def _suggestion(word: str, vectors: WordVectors) -> str:
    close = [other for other in vectors.words if other.lower() == word.lower()]
    rank = {other: row for row, other in enumerate(vectors.words, 1)}

    def unlikeliness(other: str) -> float:
        """A slip is more often of a frequent word."""
        return 0.04 * math.log(rank[other]) - difflib.SequenceMatcher(None, word, other).ratio()

    close += sorted(difflib.get_close_matches(word, vectors.words, 50, 0.7), key=unlikeliness)
    if close:
        return f"Did you mean {' or '.join(map(repr, list(dict.fromkeys(close))[:3]))}?"
    return "Vectors trained with --subwords 3-6, or a lower --min-count, know more words."

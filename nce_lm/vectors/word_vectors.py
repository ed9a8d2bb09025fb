"""A loaded set of word vectors, and looking words up in it.

A word is found however the user spells it, as far as training would have read it the same way: for
example in capitals, if the text was lower-cased. A word that is not in the vocabulary may still get
a *guessed* vector from its character n-grams.
"""

import difflib
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nce_lm.base.arrays import Floats, Integers
from nce_lm.base.errors import NceLmError
from nce_lm.base.properties import cached_property
from nce_lm.embedding.table import TextEmbeddings
from nce_lm.io.cleaning import clean_string
from nce_lm.io.normalising import normalise_spelling, with_other_apostrophes
from nce_lm.io.packed import PackedTexts
from nce_lm.io.symbols import SPACE_MARK
from nce_lm.text.tokenizers import Tokenizer
from nce_lm.vectors.subwords import SubwordModel

# What the commonest word's count is taken to be, for a file that has no counts.
_ASSUMED_TOP_COUNT = 10**8

# For suggesting what a user meant by an unknown word.
_MAX_COMPARED_WORDS = 100_000  # Only the commonest words are compared, since difflib is slow.
_MIN_SIMILARITY = 0.7  # As difflib measures it, from 0 to 1.
_MAX_CANDIDATES = 50
_RARITY_PENALTY = 0.04  # A candidate's similarity is lowered by this times ln(frequency rank).
_MAX_SUGGESTIONS = 3


class UnknownWord(NceLmError, KeyError):
    """A word has no vector.

    The advice is slow to work out, and a program that catches the error never reads it. So `advise`
    is called only when the message is needed.
    """

    def __init__(self, word: str, advise: Callable[[], str] = lambda: "") -> None:
        super().__init__(word)
        self._advise = advise

    def __str__(self) -> str:
        return f"{self.args[0]!r} is not in the vocabulary. {self._advise()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return UnknownWord, self.args  # Pickling `advise` would take all the vectors along.


@dataclass(frozen=True)
class WordVectors:
    """Words and their vectors. It is the same whether they came from a run or from a file."""

    words: list[str]  # By falling frequency.
    matrix: Floats  # (words, dim)
    known_counts: Integers | None = None  # How often each word occurred. Most files do not say.
    tokenizer: Tokenizer | None = None  # What split the training text. A file has none.
    subwords: SubwordModel | None = None
    identity: Hashable = None  # It tells these vectors from any that later replace them on disk.
    # For embedding texts, a run of word vectors has a second matrix. Text embeddings have a table
    # and a tokenizer of their own, and their tokens stand for the words.
    text_matrix: Floats | None = None
    embeddings: TextEmbeddings | None = None

    @property
    def dim(self) -> int:
        """The length of a vector."""
        return int(self.matrix.shape[1])

    @cached_property
    def counts(self) -> Integers:
        """How often each word occurred. If that is not known, it is estimated by Zipf's law."""
        if self.known_counts is None:
            return _ASSUMED_TOP_COUNT // np.arange(1, len(self.words) + 1)
        return self.known_counts

    @cached_property
    def norms(self) -> Floats:
        """The `row_norms` of the matrix."""
        return row_norms(self.matrix)

    @cached_property
    def row_by_word(self) -> dict[str, int]:
        """Each word's row, under its stored spelling, and also as `normalise_spelling` gives it."""
        rows = dict(zip(self.words, range(len(self.words)), strict=True))
        for row, word in enumerate(self.words):
            if not word.isascii():
                rows.setdefault(normalise_spelling(word) or word, row)
        return rows

    def normalise(self, word: str) -> str:
        """Return a word as training would have spelt it."""
        if self.tokenizer:
            return self.tokenizer.normalise_word(word)
        return normalise_spelling(word) or word

    def find_row(self, word: str) -> int | None:
        """Return the row of a word as a user has typed it, or None.

        The word is normalised as the training text was. It is then tried as it stands, with _ or ▁
        for its spaces, and with other apostrophes, unless training told those apart.
        """
        rows = self.row_by_word
        # Another tool's file has no tokenizer. Its words may not be in normal form, and two of them
        # may have the same one, so there an exact match comes first.
        if word in rows and not self.tokenizer:
            return rows[word]
        word = self.normalise(word)
        if word in rows:
            return rows[word]
        phrase_words = word.split()
        spellings = ["_".join(phrase_words), SPACE_MARK.join(phrase_words)]
        if not self.tokenizer or self.tokenizer.config.normalise:
            spellings += with_other_apostrophes(word)
        for spelling in spellings:
            if spelling in rows:
                return rows[spelling]
        return None

    def vector(self, word: str) -> Floats:
        """Return a word's stored or guessed vector. Raise `UnknownWord` if it has neither."""
        row = self.find_row(word)
        if row is not None:
            return np.asarray(self.matrix[row])
        guesses = self.guess_vectors([self.normalise(word)])
        if guesses.any():
            return np.asarray(guesses[0])
        raise UnknownWord(word, partial(_advice_for_unknown_word, word, self))

    def guess_vectors(self, words: list[str]) -> Floats:
        """Return (words, dim) vectors from the words' parts, with zeros where none is known."""
        if self.embeddings:
            return self.embeddings.embed(
                PackedTexts.from_texts([clean_string(word, "a word") for word in words])
            )
        if self.subwords:
            return self.subwords.guess_vectors(["_".join(word.split()) for word in words])
        return np.zeros((len(words), self.dim), np.float32)

    def subset(self, words: Sequence[str]) -> tuple["WordVectors", list[str]]:
        """Return the vectors of only these words, and a list of the words that have none.

        Known words stay in order of frequency. Words with guessed vectors follow, with counts of 1.
        """
        rows = {self.normalise(word): self.find_row(word) for word in words}
        known_rows = sorted({row for row in rows.values() if row is not None})
        unseen = np.array([word for word, row in rows.items() if row is None], object)
        guesses = self.guess_vectors(unseen.tolist())
        is_guessed = guesses.any(1)
        subset = WordVectors(
            words=[self.words[row] for row in known_rows] + unseen[is_guessed].tolist(),
            matrix=np.concatenate([self.matrix[known_rows], guesses[is_guessed]]),
            known_counts=np.append(self.counts[known_rows], np.ones(is_guessed.sum(), np.int64)),
            subwords=self.subwords,
        )
        return subset, unseen[~is_guessed].tolist()


def row_norms(matrix: Floats) -> Floats:
    """Return each row's Euclidean norm, but 1 for a row of zeros, whose cosines are then 0."""
    squares = np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)
    return np.where(squares > 0, np.sqrt(squares), 1).astype(np.float32)


def unit_rows(matrix: Floats) -> Floats:
    """Return the rows scaled to a norm of 1. A row of zeros stays as it is."""
    return matrix / row_norms(matrix)[:, None]


def cosine(first: Floats, second: Floats) -> float:
    """Return the cosine between two vectors, or 0 if either is all zeros."""
    pair = np.array([first, second], np.float64)  # The squares of float32s cannot overflow in it.
    (first_square, product), (_, second_square) = pair.dot(pair.T).tolist()
    norms = math.sqrt(first_square * second_square)
    return float(product / norms) if norms else 0.0


def without_separators(word: str) -> str:
    """Return a word with ▁ for any white space or zero byte, which would end it in a file."""
    return re.sub(r"[\s\0]", SPACE_MARK, word)


def _advice_for_unknown_word(word: str, vectors: WordVectors) -> str:
    suggestions = _similar_spellings(word, vectors.words)[:_MAX_SUGGESTIONS]
    if suggestions:
        *others, last = map(repr, suggestions)
        choices = f"{', '.join(others)} or {last}" if others else last
        return f"Did you mean {choices}?"
    if vectors.subwords:
        return "None of its character n-grams is known either. Train on text that has some."
    return "Vectors trained with subwords, or a lower minimum count, know more words."


def _similar_spellings(word: str, vocabulary: list[str]) -> list[str]:
    """Return the words that may have been meant, with the likeliest first."""
    other_cases = [other for other in vocabulary if other.lower() == word.lower()]
    frequency_rank = {other: rank for rank, other in enumerate(vocabulary[:_MAX_COMPARED_WORDS], 1)}

    def unlikeliness(candidate: str) -> float:
        """Return a cost that is low for a word that is similar and frequent."""
        similarity = difflib.SequenceMatcher(None, word, candidate).ratio()
        return _RARITY_PENALTY * math.log(frequency_rank[candidate]) - similarity

    candidates = difflib.get_close_matches(word, frequency_rank, _MAX_CANDIDATES, _MIN_SIMILARITY)
    return list(dict.fromkeys(other_cases + sorted(candidates, key=unlikeliness)))

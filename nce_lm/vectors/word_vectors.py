from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float32]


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

"""Accuracy on analogies and correlation with similarity scores, by gensim's conventions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nce_lm.vectors.sets import Analogies, Similarities
from nce_lm.vectors.word_vectors import WordVectors, unit

ANALOGY_WORDS = 30_000

_BLOCK_QUESTIONS = 512


def evaluate(vectors: WordVectors, items: Analogies | Similarities) -> dict[str, Any]:
    """A figure is None if too few items are covered to give one."""
    if isinstance(items, Analogies):
        return _analogies(vectors, items)
    covered, rows = _look_up(_caseless(vectors.words), items.pairs, 2)
    first, second = (unit(vectors.matrix[column]) for column in rows.T)
    return {
        "spearman": spearman((first * second).sum(1), np.array(items.scores)[covered]),
        **_coverage(covered),
    }


def spearman(first: NDArray[Any], second: NDArray[Any]) -> float | None:
    if min(len(np.unique(values)) for values in (first, second)) < 2:
        return None
    return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


def _analogies(vectors: WordVectors, items: Analogies) -> dict[str, Any]:
    words, matrix = vectors.words[:ANALOGY_WORDS], unit(vectors.matrix[:ANALOGY_WORDS])
    index = _caseless(words)
    commonest_form = np.array([index[word.upper()] for word in words])
    variants = np.flatnonzero(commonest_form != np.arange(len(words)))
    covered, rows = _look_up(index, items.questions, 4)
    right = np.zeros(len(rows), bool)
    for start in range(0, len(rows), _BLOCK_QUESTIONS):
        a, b, c, d = rows[start : start + _BLOCK_QUESTIONS].T
        cosines = (matrix[b] - matrix[a] + matrix[c]) @ matrix.T
        for given in (a, b, c):
            cosines[np.arange(len(given)), given] = -np.inf
            questions, forms = np.nonzero(commonest_form[variants] == given[:, None])
            cosines[questions, variants[forms]] = -np.inf
        right[start : start + len(d)] = commonest_form[cosines.argmax(1)] == d
    sections = np.array(items.sections, object)

    def figures(chosen: NDArray[np.bool_]) -> dict[str, Any]:
        answers = right[chosen[covered]]
        accuracy = float(answers.mean()) if len(answers) else None
        return {"accuracy": accuracy, **_coverage(covered[chosen])}

    parts = {name: figures(sections == name) for name in dict.fromkeys(items.sections) if name}
    return figures(np.ones(len(covered), bool)) | {"sections": parts}


def _caseless(words: Sequence[str]) -> dict[str, int]:
    """The row of each word's most frequent form."""
    return {words[row].upper(): row for row in reversed(range(len(words)))}


def _look_up(
    index: dict[str, int], items: Sequence[Sequence[str]], width: int
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Which items have all their words there, and those items' rows."""
    rows = np.array([[index.get(word.upper(), -1) for word in item] for item in items], np.intp)
    rows = rows.reshape(-1, width)
    covered = np.all(rows >= 0, 1)
    return covered, rows[covered]


def _coverage(covered: NDArray[np.bool_]) -> dict[str, float]:
    found = int(covered.sum())
    return {"coverage": found / max(len(covered), 1), "covered": found, "items": len(covered)}


def _ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2

"""Measures word vectors on sets of analogies and of similarities, with gensim's results.

As in gensim, letter case is ignored, and an item that has an unknown word is skipped. The other
items are *covered*, and their fraction of the set is reported beside each measure.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nce_lm.base.arrays import Booleans, Indices
from nce_lm.base.correlation import spearman
from nce_lm.base.errors import log
from nce_lm.embedding.bags import NO_ROW
from nce_lm.io.cleaning import clean_string
from nce_lm.io.normalising import comparison_key
from nce_lm.io.packed import PackedTexts
from nce_lm.vectors.evaluation_sets import WORDS_IN_ANALOGY, Analogies, Similarities, read_set
from nce_lm.vectors.word_embedder import WordEmbedder
from nce_lm.vectors.word_vectors import WordVectors, unit_rows

# An analogy is answered from among this many of the commonest words, as in word2vec's evaluation.
ANALOGY_WORDS = 30_000

_BLOCK_QUESTIONS = 512  # Questions are answered this many at a time, which bounds the memory.
_LOW_COVERAGE = 0.25  # Below this, a result comes with a warning.


def evaluate_sets(
    load: Callable[[], WordVectors], paths: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield the results for the set in each file. A measure is None if too few items are covered.

    Loading vectors can be slow, so `load` is called only after every set has been read and checked.
    """
    evaluation_sets = [read_set(path) for path in paths]
    vectors = load()
    for path, evaluation_set in zip(paths, evaluation_sets, strict=True):
        if isinstance(evaluation_set, Analogies):
            results = _evaluate_analogies(vectors, evaluation_set)
        elif evaluation_set.are_sentences or vectors.embeddings:
            results = _evaluate_text_pairs(vectors, evaluation_set)
        else:
            results = _evaluate_similarities(vectors, evaluation_set)
        if results["coverage"] < _LOW_COVERAGE:
            log.warning(
                f"the vectors cover only {results['coverage']:.0%} of {path}, so its figure "
                "says little. Is it in their language? More text would cover more."
            )
        yield {"set": path} | results


def _evaluate_similarities(vectors: WordVectors, similarities: Similarities) -> dict[str, Any]:
    """Return the rank correlation between the pairs' cosines and their scores."""
    row_by_word = _caseless_rows(vectors.words)
    is_covered, rows = _look_up(row_by_word, similarities.pairs, words_per_item=2)
    first_vectors = unit_rows(vectors.matrix[rows[:, 0]])
    second_vectors = unit_rows(vectors.matrix[rows[:, 1]])
    cosines = (first_vectors * second_vectors).sum(1)
    scores = np.array(similarities.scores)[is_covered]
    return {"spearman": spearman(cosines, scores), **_coverage(is_covered)}


def _evaluate_text_pairs(vectors: WordVectors, similarities: Similarities) -> dict[str, Any]:
    """Do the same for the pairs' embeddings. No pair is skipped: an unknown text's cosine is 0."""
    embedder = vectors.embeddings or WordEmbedder(vectors)
    first_vectors, second_vectors = (
        embedder.embed(PackedTexts.from_texts([clean_string(text, "a pair") for text in texts]))
        for texts in zip(*similarities.pairs, strict=True)
    )
    cosines = np.vecdot(first_vectors, second_vectors)
    is_covered = np.asarray(first_vectors.any(1) & second_vectors.any(1))
    return {"spearman": spearman(cosines, np.array(similarities.scores)), **_coverage(is_covered)}


def _evaluate_analogies(vectors: WordVectors, analogies: Analogies) -> dict[str, Any]:
    """Return the fraction of covered questions that are answered rightly, in all and by section."""
    row_by_word = _caseless_rows(vectors.words[:ANALOGY_WORDS])
    is_covered, questions = _look_up(row_by_word, analogies.questions, WORDS_IN_ANALOGY)
    is_right = _answer_analogies(vectors, row_by_word, questions) == questions[:, -1]

    sections = np.array(analogies.sections, object)
    results_by_section = {}
    for name in dict.fromkeys(analogies.sections):
        if name:
            is_in_section = sections == name
            results_by_section[name] = _accuracy(
                is_right[is_in_section[is_covered]], is_covered[is_in_section]
            )
    return _accuracy(is_right, is_covered) | {"sections": results_by_section}


def _answer_analogies(
    vectors: WordVectors, row_by_word: dict[str, int], questions: Indices
) -> Indices:
    """Return, for each question of rows (a, b, c, d), the row of the word nearest to b - a + c.

    Words that differ only in case count as one, which is known by the row of its commonest form.
    No form of a, b or c may be the answer.
    """
    words = vectors.words[:ANALOGY_WORDS]
    matrix = unit_rows(vectors.matrix[:ANALOGY_WORDS])
    commonest_form = np.array([row_by_word[_caseless(word)] for word in words])
    rarer_forms = np.flatnonzero(commonest_form != np.arange(len(words)))

    answers = np.zeros(len(questions), np.intp)
    for start in range(0, len(questions), _BLOCK_QUESTIONS):
        block = slice(start, start + _BLOCK_QUESTIONS)
        a, b, c, _ = questions[block].T
        scores = (matrix[b] - matrix[a] + matrix[c]) @ matrix.T  # (questions, words)
        for given in (a, b, c):
            scores[np.arange(len(given)), given] = -np.inf
            is_form_of_given = commonest_form[rarer_forms] == given[:, None]  # (questions, forms)
            question_ids, form_ids = np.nonzero(is_form_of_given)
            scores[question_ids, rarer_forms[form_ids]] = -np.inf
        answers[block] = commonest_form[scores.argmax(1)]
    return answers


def _caseless(word: str) -> str:
    return comparison_key(word).upper()


def _caseless_rows(words: Sequence[str]) -> dict[str, int]:
    """Map each word, in capitals, to the row of its commonest form, which is its first."""
    rows: dict[str, int] = {}
    for row, word in enumerate(words):
        rows.setdefault(_caseless(word), row)
    return rows


def _look_up(
    row_by_word: dict[str, int], items: Sequence[Sequence[str]], words_per_item: int
) -> tuple[Booleans, Indices]:
    """Return whether each item is covered, and (covered items, words_per_item) rows."""
    item_rows = []
    for item in items:
        item_rows.append([row_by_word.get(_caseless(word), NO_ROW) for word in item])
    rows = np.array(item_rows, np.intp).reshape(-1, words_per_item)
    is_covered = np.all(rows != NO_ROW, 1)
    return is_covered, rows[is_covered]


def _accuracy(is_right: Booleans, is_covered: Booleans) -> dict[str, Any]:
    """Summarise some questions. `is_right` has an entry only for those that are covered."""
    accuracy = float(is_right.mean()) if len(is_right) else None
    return {"accuracy": accuracy, **_coverage(is_covered)}


def _coverage(is_covered: Booleans) -> dict[str, float]:
    num_items = len(is_covered)
    num_covered = int(is_covered.sum())
    return {"coverage": num_covered / max(num_items, 1), "covered": num_covered, "items": num_items}

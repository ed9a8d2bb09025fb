"""Sets of analogies and of similarities: reading them, and measuring vectors as gensim does."""

import csv
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Doubles, Indices
from nce_lm.base.errors import NceLmError, log
from nce_lm.io.lines import read_list
from nce_lm.io.normalising import comparable
from nce_lm.vectors.space import WordVectors, unit

ANALOGY_WORDS = 30_000

_BLOCK_QUESTIONS = 512
_LOW_COVERAGE = 0.25


@dataclass(frozen=True)
class Analogies:
    """a is to b as c is to d."""

    questions: list[tuple[str, ...]] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)  # of each question


@dataclass(frozen=True)
class Similarities:
    pairs: list[tuple[str, ...]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


def measure(load: Callable[[], WordVectors], paths: Sequence[str]) -> Iterator[dict[str, Any]]:
    """The figures for each set."""
    sets = [read_set(path) for path in paths]
    vectors = load()
    for path, items in zip(paths, sets, strict=True):
        result = figures_of(vectors, items)
        if result["coverage"] < _LOW_COVERAGE:
            log.warning(
                f"the vectors cover only {result['coverage']:.0%} of {path}, so its figure "
                "says little. Is it in their language? More text would cover more."
            )
        yield {"set": path} | result


def read_set(path: str) -> Analogies | Similarities:
    lines = {
        number: line.strip()
        for number, line in enumerate(read_list(path, "an evaluation set"), 1)
        if line.strip().strip(",;") and not line.lstrip().startswith("#")
    }
    if not lines:
        raise NceLmError(f"{path} is empty. It needs analogies, or pairs of words with scores.")
    if any(_pair(line) for line in list(lines.values())[:2]):
        return _similarities(lines, path)
    return _analogies(lines, path)


def figures_of(vectors: WordVectors, items: Analogies | Similarities) -> dict[str, Any]:
    """A figure is None if too few items are covered to give one."""
    if isinstance(items, Analogies):
        return _accuracy(vectors, items)
    covered, rows = _look_up(_caseless(vectors.words), items.pairs, 2)
    first, second = (unit(vectors.matrix[column]) for column in rows.T)
    return {
        "spearman": _spearman((first * second).sum(1), np.array(items.scores)[covered]),
        **_coverage(covered),
    }


def _analogies(lines: dict[int, str], path: str) -> Analogies:
    result, section = Analogies(), ""
    for number, line in lines.items():
        if line.startswith(":") and len(line.split()) != 4:
            section = line[1:].strip()
        elif len(words := line.split()) == 4 and not re.search(r"\s\d+\.\d+(\s|$)", line):
            result.questions.append(tuple(words))
            result.sections.append(section)
        else:
            raise NceLmError(
                f"{path}, line {number} is {line!r:.60}. A set has four words on each line, under "
                "lines such as ': capitals'; or two words and a score, and no other columns "
                "(for SimLex-999.txt: cut -f1,2,4)."
            )
    return result


def _similarities(lines: dict[int, str], path: str) -> Similarities:
    result = Similarities()
    for index, (number, line) in enumerate(lines.items()):
        if pair := _pair(line):
            result.pairs.append(pair[:2])
            result.scores.append(pair[2])
        elif not index:
            log.info(f"Taking line {number} of {path} for a header: {line!r:.60}")
        else:
            raise NceLmError(
                f"{path}, line {number} is {line!r:.60}. It should be two words and a score, "
                "separated by tabs, commas or spaces."
            )
    return result


def _pair(line: str) -> tuple[str, str, float] | None:
    # Only a spreadsheet's columns are quoted: elsewhere, a quotation mark may be a word.
    for mark in ("\t", ",", ";", None):
        with suppress(ValueError, csv.Error):
            fields = line.split(mark)
            if mark in (",", ";"):
                fields = next(csv.reader([line.rstrip(mark)], delimiter=mark))
            first, second, score = map(str.strip, fields)
            if math.isfinite(float(score)):
                return first, second, float(score)
    return None


def _spearman(first: Array, second: Array) -> float | None:
    if min(len(np.unique(values)) for values in (first, second)) < 2:
        return None
    return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


def _accuracy(vectors: WordVectors, items: Analogies) -> dict[str, Any]:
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

    def figures(chosen: Booleans) -> dict[str, Any]:
        answers = right[chosen[covered]]
        accuracy = float(answers.mean()) if len(answers) else None
        return {"accuracy": accuracy, **_coverage(covered[chosen])}

    parts = {name: figures(sections == name) for name in dict.fromkeys(items.sections) if name}
    return figures(np.ones(len(covered), bool)) | {"sections": parts}


def _caseless(words: Sequence[str]) -> dict[str, int]:
    """The row of each word's most frequent form."""
    return {comparable(words[row]).upper(): row for row in reversed(range(len(words)))}


def _look_up(
    index: dict[str, int], items: Sequence[Sequence[str]], width: int
) -> tuple[Booleans, Indices]:
    """Which items have all their words there, and those items' rows."""
    rows = np.array(
        [[index.get(comparable(word).upper(), -1) for word in item] for item in items], np.intp
    )
    rows = rows.reshape(-1, width)
    covered = np.all(rows >= 0, 1)
    return covered, rows[covered]


def _coverage(covered: Booleans) -> dict[str, float]:
    found = int(covered.sum())
    return {"coverage": found / max(len(covered), 1), "covered": found, "items": len(covered)}


def _ranks(values: Array) -> Doubles:
    """Equal values share the mean of their ranks."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2

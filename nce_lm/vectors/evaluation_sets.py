"""Reads the sets that word vectors are measured on: analogies, or pairs with similarity scores.

Published sets vary in their separators, headers and comments, and all the usual ways are accepted.
"""

import csv
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from nce_lm.base.errors import NceLmError, log
from nce_lm.io.whole_files import read_list
from nce_lm.text.tokenizers import UNSPACED_CHARACTER

WORDS_IN_ANALOGY = 4

_SEPARATORS = ("\t", ",", ";", None)  # In the order that they are tried. None is any white space.
# Only a spreadsheet's columns are quoted. Elsewhere, a quotation mark may be a word.
_SPREADSHEET_SEPARATORS = (",", ";")
_MAX_UNSPACED_WORD_LENGTH = 8  # In characters, in a script such as Japanese.
_DECIMAL_NUMBER = r"\s\d+\.\d+(\s|$)"


@dataclass(frozen=True)
class Analogies:
    """Questions of four words, (a, b, c, d): a is to b as c is to d."""

    questions: list[tuple[str, ...]] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)  # Each question's section, or "".


@dataclass(frozen=True)
class Similarities:
    """Pairs of words or of sentences, each with a score for how similar they are."""

    pairs: list[tuple[str, ...]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)

    @property
    def are_sentences(self) -> bool:
        """Whether most of the texts have several words, or are too long to be one."""
        texts = [text for pair in self.pairs for text in pair]
        num_sentences = sum(" " in text or _is_unspaced_sentence(text) for text in texts)
        return 2 * num_sentences > len(texts)


class _ScoredPair(NamedTuple):
    words: tuple[str, str]
    score: float


def read_set(path: str) -> Analogies | Similarities:
    """Read a set of either kind. Its first two lines tell which, since one may be a header."""
    lines = _numbered_lines(path)
    if not lines:
        raise NceLmError(f"{path} is empty. It needs analogies, or pairs of words with scores.")
    if any(_parse_pair(line) for _, line in lines[:2]):
        return _parse_similarities(lines, path)
    return _parse_analogies(lines, path)


def _is_unspaced_sentence(text: str) -> bool:
    return len(text) > _MAX_UNSPACED_WORD_LENGTH and bool(regex.search(UNSPACED_CHARACTER, text))


def _numbered_lines(path: str) -> list[tuple[int, str]]:
    """Return each line with its number, except for comments and a spreadsheet's empty rows."""
    lines = []
    for number, line in enumerate(read_list(path, "an evaluation set"), 1):
        line = line.strip()
        # A sentence may start with a hashtag.
        is_comment = line.startswith("#") and not ("\t" in line and _parse_pair(line))
        if line.strip(",;") and not is_comment:
            lines.append((number, line))
    return lines


def _parse_analogies(lines: list[tuple[int, str]], path: str) -> Analogies:
    analogies = Analogies()
    section = ""
    for number, line in lines:
        words = line.split()
        has_four_words = len(words) == WORDS_IN_ANALOGY
        if line.startswith(":") and not has_four_words:
            section = line[1:].strip()
        # A decimal number gives away a set of similarities that has a fourth column.
        elif has_four_words and not re.search(_DECIMAL_NUMBER, line):
            analogies.questions.append(tuple(words))
            analogies.sections.append(section)
        else:
            raise NceLmError(
                f"{path}, line {number} is {line!r:.60}. A set has four words on each line, under "
                "lines such as ': capitals'; or two words and a score, and no other columns "
                "(for SimLex-999.txt: cut -f1,2,4)."
            )
    return analogies


def _parse_similarities(lines: list[tuple[int, str]], path: str) -> Similarities:
    similarities = Similarities()
    for index, (number, line) in enumerate(lines):
        pair = _parse_pair(line)
        if pair:
            similarities.pairs.append(pair.words)
            similarities.scores.append(pair.score)
        elif index == 0:
            log.info(f"Taking line {number} of {path} for a header: {line!r:.60}")
        else:
            raise NceLmError(
                f"{path}, line {number} is {line!r:.60}. It should be two words and a score, "
                "separated by tabs, commas or spaces; or two sentences and a score, between tabs."
            )
    return similarities


def _parse_pair(line: str) -> _ScoredPair | None:
    """Return a line's two words and its score, or None if no separator splits it into those."""
    for separator in _SEPARATORS:
        with suppress(ValueError, csv.Error):
            if separator in _SPREADSHEET_SEPARATORS:
                columns = next(csv.reader([line.rstrip(separator)], delimiter=separator))
            else:
                columns = line.split(separator)
            first, second, score = map(str.strip, columns)
            if math.isfinite(float(score)):
                return _ScoredPair((first, second), float(score))
    return None

"""Reads sets of analogies and of similarities, and tells them apart by their lines."""

import csv
import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass, field

from nce_lm.corpus.word_list import read_lines
from nce_lm.errors import NceLmError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Analogies:
    """a is to b as c is to d."""

    questions: list[tuple[str, ...]] = field(default_factory=list)
    sections: list[str] = field(default_factory=list)  # of each question


@dataclass(frozen=True)
class Similarities:
    pairs: list[tuple[str, ...]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


def read_set(path: str) -> Analogies | Similarities:
    lines = {
        number: line.strip()
        for number, line in enumerate(read_lines(path, "an evaluation set"), 1)
        if line.strip().strip(",;") and not line.lstrip().startswith("#")
    }
    if not lines:
        raise NceLmError(f"{path} is empty. It needs analogies, or pairs of words with scores.")
    if any(_pair(line) for line in list(lines.values())[:2]):
        return _similarities(lines, path)
    return _analogies(lines, path)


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

"""Reads the files that go with an n-best list: the decoder's scores, and the references.

Their lines are `key value` and `utterance the words`, in any order.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from nce_lm.base.errors import NceLmError, log
from nce_lm.config.schema import InputConfig
from nce_lm.io.cleaning import clean_line
from nce_lm.io.files import Source
from nce_lm.io.records import read_records
from nce_lm.pipelines.rescore.formats import ListFormat, Moses, naming_line, parse_finite_number


class Keys(NamedTuple):
    """The keys of a file, with the file's name for messages."""

    file_name: str
    keys: Collection[str]


def read_lines(source: Source, config: InputConfig) -> Iterator[tuple[int, str]]:
    """Yield each line's number and its clean text, which is empty if the line was skipped."""
    # With `extract`, there is no warning that the file looks like a table.
    for batch, texts in read_records([source], config, extract=lambda line: line):
        for number, text in zip(batch.line_numbers, texts or (), strict=False):
            yield number, (text or b"").decode().strip()


def read_numbers(source: Source, config: InputConfig) -> dict[str, float]:
    """Return a file of scores or costs, by their hypotheses' keys."""
    numbers: dict[str, float] = {}
    for line_number, line in read_lines(source, config):
        key, _, value = line.partition(" ")
        with naming_line(source.name, line_number):
            if key in numbers:
                raise ValueError(f"repeats the key {key!r:.60}. Keep one")
            if key:
                numbers[key] = parse_finite_number(value, "score")
    return numbers


def parse_references(
    lines: list[str], file_name: str, utterances: Collection[str], list_format: ListFormat
) -> dict[str, list[str]]:
    """Return the words of each utterance's reference. `utterances` are those of the list.

    Moses's references usually have no keys. Line n, counted from 0, is then that of the id n.
    """
    rows = [line.split() for line in lines]
    if isinstance(list_format, Moses) and not _have_keys(rows, utterances):
        while len(rows) > len(utterances) and not rows[-1]:  # Blank lines end the file.
            rows.pop()
        return {str(index): words for index, words in enumerate(rows)}

    references: dict[str, list[str]] = {}
    for line_number, row in enumerate(rows, 1):
        if not row:
            continue
        key = row[0]
        words = clean_line(" ".join(row[1:])).split()  # This drops any <s> after the key.
        if key in references and references[key] != words:
            raise NceLmError(
                f"{file_name}, line {line_number} repeats the key {key!r:.60}. Keep one."
            )
        references[key] = words
    return references


def _have_keys(rows: list[list[str]], utterances: Collection[str]) -> bool:
    """Return whether the first words of Moses's references are ids, and not part of their text."""
    first_words = [row[0] for row in rows if row]
    are_distinct = len(set(first_words)) == len(first_words)
    look_like_ids = len(first_words) > 1 and are_distinct and all(map(str.isdecimal, first_words))
    return look_like_ids or set(first_words) >= set(utterances)


def check_keys_match(nbest: Keys, other: Keys, noun: str, ignored: Collection[str] = ()) -> None:
    """Raise NceLmError if the other file lacks any of the list's keys, and warn if it has more.

    `noun` is what messages call a key. There is no warning about those that are `ignored`.
    """
    missing = [key for key in nbest.keys if key not in other.keys]
    if missing:
        example = f"Its first is {next(iter(other.keys))!r:.60}" if other.keys else "It has none"
        raise NceLmError(
            f"{other.file_name} lacks {len(missing):,} of the {noun}s in {nbest.file_name}, such "
            f"as {missing[0]!r:.60}. {example}. Are the two from the same decoding?"
        )
    extra = set(other.keys) - set(nbest.keys) - set(ignored)
    if extra:
        log.warning(
            f"{nbest.file_name} lacks {len(extra):,} of the {noun}s in {other.file_name}, such as "
            f"{min(extra)!r:.60}. They are left out."
        )

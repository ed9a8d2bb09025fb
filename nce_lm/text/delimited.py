"""CSV and TSV: finds the header, and where each row and cell ends.

The csv module cannot say which bytes were a row's, and a filter must pass those on.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

from nce_lm.config.schema import InputConfig
from nce_lm.errors import NceLmError
from nce_lm.text.fields import listed

_DELIMITERS = "\t,;|"
_MOST_TITLES = 20  # lines above the header
_QUOTED = rb'"((?:[^"]++|"")*+)'
_UNCLOSED = re.compile(_QUOTED + rb"\Z")


@dataclass(frozen=True)
class Header:
    delimiter: bytes
    names: list[str]
    column: int  # the text's
    lines: int  # that it takes, with any titles above it


def is_named_as_table(name: str) -> bool:
    return bool({".csv", ".tsv"} & {*PurePath(name.lower()).suffixes[-2:]})


def find_header(head: str, name: str, config: InputConfig) -> Header | None:
    """In the start of a file. None if it is no table, and so should be JSON Lines."""
    assert config.field
    lines = head.lstrip("\ufeff").split("\n", _MOST_TITLES)[:_MOST_TITLES]
    if head.lstrip("\ufeff \t\r\n")[:1] in ("", "{"):
        return None
    guesses = []
    for number, line in enumerate(lines, 1):
        splits = {x: _names_in(line, x.encode()) for x in _DELIMITERS}
        for delimiter, names in sorted(splits.items(), key=lambda x: -len(x[1])):
            if (column := _column_of(config.field, names, name)) is not None:
                return Header(delimiter.encode(), names, column, number)
            guesses.append(names)
    usual = max(guesses[: len(_DELIMITERS)], key=len)
    if is_named_as_table(name):
        usual = usual if sum(map(bool, usual)) > 1 else max(guesses, key=len)
    elif len(usual) < 2 or config.errors == "skip" or any(x.startswith("{") for x in lines):
        return None
    raise NceLmError(
        f"{name} has no column {config.field!r}. By its header, its columns are: {listed(usual)}. "
        "--field applies to every file given."
    )


def split_rows(
    data: bytes, delimiter: bytes, width: int, is_whole: bool
) -> Iterator[tuple[int, list[bytes]]]:
    """The lines that each row takes, and its cells. Unless the data `is_whole`, it stops before a
    row whose quotes are still open. Raises ValueError if CSV ends so.
    """
    end_of_cell = rb"(%b|\r*\n|\r*\Z)" % (escaped := re.escape(delimiter))
    quoted = re.compile(_QUOTED + b'"' + end_of_cell)
    bare = re.compile(rb"([^%b\n]*+)(%b|\n|\Z)" % (escaped, escaped))
    start = 0
    while start < len(data):
        end = data.find(b"\n", start) + 1 or len(data)
        if data.find(b'"', start, end) < 0:
            yield 1, data[start:end].rstrip(b"\r\n").split(delimiter)
            start = end
            continue
        cells, lines, after = [], 1, delimiter
        while after == delimiter:
            match = quoted.match(data, start)
            if match and not _is_rows(match[1], delimiter, width):
                cells.append(match[1].replace(b'""', b'"'))
                lines += match[1].count(b"\n")
            else:
                if _UNCLOSED.match(data, start):
                    if not is_whole:
                        return
                    if delimiter != b"\t":
                        raise ValueError("opens a quote that is never closed")
                match = bare.match(data, start)
                assert match
                cells.append(match[1].rstrip(b"\r"))
            start, after = match.end(), match[2]
        yield lines, cells


def _is_rows(quoted: bytes, delimiter: bytes, width: int) -> bool:
    """Much TSV quotes nothing, and there a quotation may open in one row and close in a later."""
    breaks = quoted.count(b"\n")
    return delimiter == b"\t" and 0 < breaks * (width - 1) == quoted.count(delimiter)


def _names_in(line: str, delimiter: bytes) -> list[str]:
    try:
        rows = [*split_rows(line.encode(), delimiter, 0, is_whole=True)]
    except ValueError:
        return []
    return [name.decode().strip(' "\t\xa0') for _, cells in rows for name in cells]


def _column_of(field: str, names: list[str], source: str) -> int | None:
    """A spreadsheet's header may have it in another letter case."""
    for fold in (str, str.casefold):
        columns = [at for at, name in enumerate(names) if fold(name) == fold(field.strip())]
        if len(columns) > 1:
            raise NceLmError(f"{source} has {len(columns)} columns named {field!r}. Rename one.")
        if columns:
            return columns[0]
    return None

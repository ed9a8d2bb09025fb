"""CSV and TSV: finds the header, and where each row and cell ends.

The csv module cannot say which bytes were a row's, and a filter must pass those on.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import InputConfig
from nce_lm.io.fields import listed
from nce_lm.io.lookalikes import is_named_as_table

_DELIMITERS = ",\t;|"
_MOST_TITLES = 20  # lines above the header
_FEWEST_ROWS = 20  # after a quote that is still open, to show that it is text
_QUOTED = rb'"((?:[^"]++|"")*+)'
_UNCLOSED = re.compile(_QUOTED + rb"\Z")
_INDENTATION = re.compile(rb"\n\t+")

# These complete "line 7 …".
_NEVER_CLOSED = (
    "opens a quote that is never closed. If the file is not cut short, write each quote inside a "
    'cell as ""'
)
_AMBIGUOUS = (
    "has ambiguous quotes: they may hold one cell with indented lines, or be text in several rows "
    "whose first cells are empty. Save the table as CSV, which leaves no doubt"
)


@dataclass(frozen=True)
class Header:
    delimiter: bytes
    names: list[str]
    column: int  # the text's
    lines: int  # that it takes, with any titles above it


def find_header(head: str, name: str, config: InputConfig) -> Header | None:
    """In the start of a file. None if it is no table, and so should be JSON Lines."""
    assert config.field
    lines = head.lstrip("\ufeff").split("\n", _MOST_TITLES)[:_MOST_TITLES]
    if head.lstrip("\ufeff \t\r\n")[:1] in ("", "{"):
        return None
    if not is_named_as_table(name) and any(line.startswith('{"') for line in lines):
        return None
    delimiters, widest = sorted(_DELIMITERS, key=lambda x: x != "\t" or ".tsv" not in name), [""]
    for number, line in enumerate(lines, 1):
        splits = sorted(
            ((x, _names_in(line, x.encode())) for x in delimiters), key=lambda x: -len(x[1])
        )
        for delimiter, names in splits:
            is_header = number == 1 or _filled(widest) < max(
                _filled(names), 2
            )  # a title is narrower
            if is_header and (column := column_of(config.field, names, name)) is not None:
                return Header(delimiter.encode(), names, column, number)
        widest = widest if _filled(widest) > 1 else max(widest, splits[0][1], key=_filled)
    if not is_named_as_table(name) and (len(widest) < 2 or config.errors == "skip"):
        return None
    raise NceLmError(
        f"{name} has no column {config.field!r}. By its header, its columns are: {listed(widest)}. "
        "--field applies to every file given."
    )


def split_rows(
    data: bytes, delimiter: bytes, width: int, is_whole: bool
) -> Iterator[tuple[int, list[bytes]]]:
    """The lines that each row takes, and its cells. Unless the data `is_whole`, it stops before a
    row whose quotes are still open. Raises ValueError if CSV ends so, or if quotes are ambiguous.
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
            if match and not _is_rows(data, match, delimiter, width):
                _refuse_if_ambiguous(data, match, delimiter, width)
                cells.append(match[1].replace(b'""', b'"'))
                lines += match[1].count(b"\n")
            else:
                rest = _UNCLOSED.match(data, start)
                if rest and not _is_rows(data, rest, delimiter, width, _FEWEST_ROWS):
                    if not is_whole:
                        return
                    if delimiter != b"\t":
                        raise ValueError(_NEVER_CLOSED)
                match = bare.match(data, start)
                assert match
                cells.append(match[1].rstrip(b"\r"))
            start, after = match.end(), match[2]
        yield lines, cells


def may_end_open_row(data: bytes, delimiter: bytes) -> bool:
    """Return whether these lines, which begin inside a quoted cell, may complete the cell's row.

    Only the new lines are looked at, so asking again and again about a long row takes linear time.
    """
    rows = split_rows(b'"' + data, delimiter, width=0, is_whole=False)
    return next(rows, None) is not None


def _is_rows(
    data: bytes, quoted: re.Match[bytes], delimiter: bytes, width: int, fewest: int = 1
) -> bool:
    """Return whether what looks like one quoted cell of TSV is really text in several cells.

    Much TSV quotes nothing, and there a quotation may open in one cell and close in any later one.
    The lines that it touches, of which there must be `fewest`, are then whole rows as they stand.
    """
    if delimiter != b"\t" or not re.search(rb"[\t\n]", quoted[1]):
        return False
    if _has_tabs_only_as_indentation(quoted[1]):
        return False
    return _touches_whole_rows(data, quoted, width, fewest)


def _refuse_if_ambiguous(
    data: bytes, quoted: re.Match[bytes], delimiter: bytes, width: int
) -> None:
    """Raise ValueError if a cell's indented lines could as well be rows with empty first cells.

    A doubled quote shows that a program quoted the cell. A single indented line is taken for the
    start of a paragraph, and nothing but a run of lines that all fit the columns raises doubt.
    """
    if delimiter != b"\t" or b'""' in quoted[1] or not _has_tabs_only_as_indentation(quoted[1]):
        return
    if _touches_whole_rows(data, quoted, width, fewest=3):
        raise ValueError(_AMBIGUOUS)


def _has_tabs_only_as_indentation(text: bytes) -> bool:
    return b"\t" in text and b"\t" not in _INDENTATION.sub(b"", text)


def _touches_whole_rows(data: bytes, quoted: re.Match[bytes], width: int, fewest: int) -> bool:
    """Return whether the match touches at least `fewest` lines, each of which has `width` cells."""
    if width < 2:
        return False
    start = data.rfind(b"\n", 0, quoted.start()) + 1
    end = data.find(b"\n", quoted.end(1)) + 1 or len(data)
    lines = [line for line in data[start:end].split(b"\n") if line.strip(b"\r")]
    return len(lines) >= fewest and all(line.count(b"\t") == width - 1 for line in lines)


def _filled(names: list[str]) -> int:
    return sum(map(bool, names))


def _names_in(line: str, delimiter: bytes) -> list[str]:
    try:
        rows = [*split_rows(line.encode(), delimiter, 0, is_whole=True)]
    except ValueError:
        return []
    return [name.decode().strip(' "\t\xa0') for _, cells in rows for name in cells]


def column_of(field: str, names: list[str], source: str) -> int | None:
    """A spreadsheet's header may have it in another letter case."""
    for fold in (str, str.casefold):
        columns = [at for at, name in enumerate(names) if fold(name) == fold(field.strip())]
        if len(columns) > 1:
            raise NceLmError(f"{source} has {len(columns)} columns named {field!r}. Rename one.")
        if columns:
            return columns[0]
    return None

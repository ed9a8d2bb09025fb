"""Parses CSV and TSV: finds the header, and where each row and cell ends.

The csv module is not used, because it cannot say which bytes were a row's, and a filter must pass
those on unchanged.

Quotes follow RFC 4180, and any other quote is text. TSV is harder, since much of it quotes nothing:
a quotation in its text may open in one cell and close rows later, and so look like one quoted cell.
The two are told apart by whether the lines in between are whole rows as they stand.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.config.schema import InputConfig
from nce_lm.io.fields import quote_names
from nce_lm.io.lookalikes import is_named_as_table

_DELIMITERS = ",\t;|"
# The next three were chosen by judgement.
_MAX_HEADER_LINES = 20  # The header, with any titles above it, is within this many lines.
_MIN_ROWS_AFTER_OPEN_QUOTE = 20  # This many whole rows of TSV show that an unclosed quote is text.
_MIN_AMBIGUOUS_LINES = 3  # That is a first line and two indented ones. See `_refuse_if_ambiguous`.

# An opening quote and, as group 1, the text up to the next quote that is not doubled.
_QUOTED_TEXT = rb'"((?:[^"]++|"")*+)'
_UNCLOSED_QUOTE = re.compile(_QUOTED_TEXT + rb"\Z")
_INDENTATION = re.compile(rb"\n\t+")
_COLUMN_NUMBER = re.compile(r"[1-9][0-9]{0,5}")
# A first row with one of these in the text's column is a header, even if columns go by number.
_USUAL_TEXT_NAMES = {"text", "sentence", "content", "body", "message", "review", "comment", "tweet"}

# These messages complete the sentence "line 7 …".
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
    """What the top of a table says about its rows."""

    delimiter: bytes
    names: list[str]  # The names of the columns.
    column: int  # The index of the column that `--field` names.
    num_lines: int  # How many lines the header takes, with any titles above it. It may be 0.


def find_header(head: str, source_name: str, config: InputConfig) -> Header | None:
    """Return the header in the start of a file, or None if the file should be read as JSON Lines.

    The header is the first line that has `config.field` as a cell, under any delimiter, and has
    only titles above it. To tell titles from a header, look at the first line above that has
    several filled cells. If it has as many as this line or more, it was the real header, and the
    field's name here is just a value in a row.

    A field that is a number may instead be a column's position, in a table that has no header.

    If there is no header, raise NceLmError for a file that is named .csv or .tsv. Do so too for any
    other file that has a line of several cells, unless bad records are to be skipped.
    """
    assert config.field
    lines = head.lstrip("\ufeff").split("\n", _MAX_HEADER_LINES)[:_MAX_HEADER_LINES]
    if head.lstrip("\ufeff \t\r\n")[:1] in ("", "{"):
        return None
    has_table_name = is_named_as_table(source_name)
    if not has_table_name and any(line.startswith('{"') for line in lines):
        return None

    if header := _number_columns(head.lstrip("\ufeff"), config.field):
        return header

    # The best guess so far at the table's real header, which the error lists. It is settled by the
    # first line that has several filled cells.
    likely_names = [""]
    for line_number, line in enumerate(lines, 1):
        num_filled_above = _count_filled(likely_names)
        candidates = _split_by_each_delimiter(line, prefer_tab=".tsv" in source_name)
        for delimiter, names in candidates:
            has_only_titles_above = num_filled_above <= 1 or num_filled_above < _count_filled(names)
            if has_only_titles_above:
                column = find_column(config.field, names, source_name)
                if column is not None:
                    return Header(delimiter, names, column, num_lines=line_number)
        if num_filled_above <= 1:
            _, finest_split = candidates[0]
            likely_names = max(likely_names, finest_split, key=_count_filled)

    if not has_table_name and (len(likely_names) < 2 or config.errors == "skip"):
        return None  # It may be JSON Lines that starts with bad records.
    raise NceLmError(
        f"{source_name} has no column {config.field!r}. By its header, its columns are: "
        f"{quote_names(likely_names)}. {option('--field')} applies to every file given. If the "
        f"table has no header, give the column's number, as in {option('--field', 2)}."
    )


def _number_columns(head: str, field: str) -> Header | None:
    """If the field is the position of a column, return a header that names the columns from "1".

    Otherwise the number is a name, as in `id,2019,2020`, or in the `0,1,2` that pandas writes.
    """
    if not _COLUMN_NUMBER.fullmatch(field):
        return None
    delimiter, first_row = _guess_delimiter(head.encode())
    cells = [cell.decode(errors="replace").strip() for cell in first_row]
    filled_cells = cells if cells[0] else cells[1:]  # pandas leaves the index's name empty.
    is_header_of_pandas = filled_cells == list(map(str, range(len(filled_cells))))
    column = int(field) - 1
    if column >= len(cells) or (is_header_of_pandas and field in cells):
        return None
    names = [str(number) for number in range(1, len(cells) + 1)]
    has_header = cells[column].lower() in _USUAL_TEXT_NAMES
    return Header(delimiter, names, column, num_lines=int(has_header))


def _guess_delimiter(head: bytes) -> tuple[bytes, list[bytes]]:
    """Return the delimiter that splits the first rows most evenly, and the first row's cells."""
    candidates = []
    for delimiter in (character.encode() for character in _DELIMITERS):
        rows = split_rows(head, delimiter, num_columns=0, is_at_end=False)
        first_rows = [cells for _, cells in islice(rows, _MAX_HEADER_LINES) if any(cells)] or [
            [b""]
        ]
        num_columns = len(first_rows[0])
        num_alike = sum(len(cells) == num_columns for cells in first_rows)
        # Text seldom has tabs, so a tie goes to them.
        rank = (num_columns > 1, num_alike, delimiter == b"\t", num_columns)
        candidates.append((rank, delimiter, first_rows[0]))
    _, delimiter, first_row = max(candidates)
    return delimiter, first_row


def find_column(field: str, names: list[str], source_name: str) -> int | None:
    """Return the index of the column with that name, or None if there is none.

    An exact match is preferred, but a spreadsheet's header may have it in another letter case.
    """
    wanted = field.strip()
    columns = [index for index, name in enumerate(names) if name == wanted]
    if not columns:
        columns = [
            index for index, name in enumerate(names) if name.casefold() == wanted.casefold()
        ]
    if len(columns) > 1:
        raise NceLmError(f"{source_name} has {len(columns)} columns named {field!r}. Rename one.")
    return columns[0] if columns else None


def split_rows(
    data: bytes, delimiter: bytes, num_columns: int, is_at_end: bool
) -> Iterator[tuple[int, list[bytes]]]:
    """Yield each row of some whole lines, as the number of lines that it takes and its cells.

    If a quote is still open where the data stops, more may be coming, so that row is not yielded.
    `is_at_end` says that no more is coming. The open quote is then text in TSV, and raises
    ValueError in CSV. Ambiguous quotes in TSV raise it too. `num_columns` is 0 if it is unknown.
    """
    # The loops are not split into helpers, since a call for each row or cell would be slow.
    # In both patterns, group 1 is the cell's text, and group 2 the delimiter or line end after it.
    escaped = re.escape(delimiter)
    quoted_cell = re.compile(_QUOTED_TEXT + rb'"(%b|\r*\n|\r*\Z)' % escaped)
    bare_cell = re.compile(rb"([^%b\n]*+)(%b|\n|\Z)" % (escaped, escaped))
    offset = 0
    while offset < len(data):
        newline = data.find(b"\n", offset)
        line_end = newline + 1 if newline >= 0 else len(data)
        if data.find(b'"', offset, line_end) < 0:  # Most lines have no quotes.
            yield 1, data[offset:line_end].rstrip(b"\r\n").split(delimiter)
            offset = line_end
            continue

        cells = []
        num_lines = 1
        has_more_cells = True
        while has_more_cells:
            cell = quoted_cell.match(data, offset)
            if cell and not _is_quotation_in_tsv(data, cell, delimiter, num_columns):
                _refuse_if_ambiguous(data, cell, delimiter, num_columns)
                cells.append(cell[1].replace(b'""', b'"'))
                num_lines += cell[1].count(b"\n")
            else:
                unclosed = _UNCLOSED_QUOTE.match(data, offset)
                if unclosed and not _is_quotation_in_tsv(
                    data, unclosed, delimiter, num_columns, _MIN_ROWS_AFTER_OPEN_QUOTE
                ):
                    if not is_at_end:
                        return
                    if delimiter != b"\t":
                        raise ValueError(_NEVER_CLOSED)
                cell = bare_cell.match(data, offset)
                assert cell
                cells.append(cell[1].rstrip(b"\r"))
            offset = cell.end()
            has_more_cells = cell[2] == delimiter
        yield num_lines, cells


def may_end_open_row(data: bytes, delimiter: bytes) -> bool:
    """Return whether these lines, which begin inside a quoted cell, may complete the cell's row.

    Only the new lines are looked at, so asking again and again about a long row takes linear time.
    """
    rows = split_rows(b'"' + data, delimiter, num_columns=0, is_at_end=False)
    return next(rows, None) is not None


def _is_quotation_in_tsv(
    data: bytes, quoted: re.Match[bytes], delimiter: bytes, num_columns: int, min_lines: int = 1
) -> bool:
    """Return whether what looks like one quoted cell of TSV is really text in several cells.

    It is if the lines that it touches, at least `min_lines` of them, are whole rows as they stand.
    """
    if delimiter != b"\t" or not re.search(rb"[\t\n]", quoted[1]):
        return False
    if _has_tabs_only_as_indentation(quoted[1]):
        return False
    return _touches_whole_rows(data, quoted, num_columns, min_lines)


def _refuse_if_ambiguous(
    data: bytes, quoted: re.Match[bytes], delimiter: bytes, num_columns: int
) -> None:
    """Raise ValueError if a cell's indented lines could as well be rows with empty first cells.

    A doubled quote shows that a program quoted the cell. A single indented line is taken for the
    start of a paragraph, so only a run of lines that all fit the columns raises doubt.
    """
    if delimiter != b"\t" or b'""' in quoted[1] or not _has_tabs_only_as_indentation(quoted[1]):
        return
    if _touches_whole_rows(data, quoted, num_columns, _MIN_AMBIGUOUS_LINES):
        raise ValueError(_AMBIGUOUS)


def _has_tabs_only_as_indentation(text: bytes) -> bool:
    """Return whether the text has tabs, all of which are at the starts of its later lines."""
    return b"\t" in text and b"\t" not in _INDENTATION.sub(b"", text)


def _touches_whole_rows(
    data: bytes, quoted: re.Match[bytes], num_columns: int, min_lines: int
) -> bool:
    """Return whether a match touches at least `min_lines` lines, each with a full row of cells."""
    if num_columns < 2:
        return False
    start = data.rfind(b"\n", 0, quoted.start()) + 1
    newline = data.find(b"\n", quoted.end(1))
    end = newline if newline >= 0 else len(data)
    lines = [line for line in data[start:end].split(b"\n") if line.strip(b"\r")]
    return len(lines) >= min_lines and all(line.count(b"\t") == num_columns - 1 for line in lines)


def _split_by_each_delimiter(line: str, prefer_tab: bool) -> list[tuple[bytes, list[str]]]:
    """Return each delimiter with the names that it splits a line into, those with most first."""
    delimiters = [delimiter.encode() for delimiter in _DELIMITERS]
    if prefer_tab:  # The order of the delimiters breaks ties.
        delimiters.remove(b"\t")
        delimiters.insert(0, b"\t")
    candidates = [(delimiter, _split_names(line, delimiter)) for delimiter in delimiters]
    return sorted(candidates, key=lambda candidate: len(candidate[1]), reverse=True)


def _split_names(line: str, delimiter: bytes) -> list[str]:
    """Return the trimmed cells of a possible header, or [] if it has an unclosed quote."""
    try:
        rows = list(split_rows(line.encode(), delimiter, num_columns=0, is_at_end=True))
    except ValueError:
        return []
    return [name.decode().strip(' "\t\xa0') for _, cells in rows for name in cells]


def _count_filled(names: list[str]) -> int:
    return len(names) - names.count("")

"""Lays out a table that has a row for each run, so that it fits the terminal."""

import shutil
import sys
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_GAP = "  "
_MIN_CELL_WIDTH = 12  # However narrow the terminal is, a cell is not cut to less than this.


class Column(NamedTuple):
    """A column of printable texts, under a heading of two lines."""

    heading: tuple[str, str]
    cells: Sequence[str]
    is_numeric: bool = False  # Numbers are aligned on the right, and never cut.

    @property
    def width(self) -> int:
        return max(map(_display_width, [*self.heading, *self.cells]))


def terminal_width() -> int | None:
    """Return the width of standard output, or None for a pipe or a file, which has no limit."""
    if sys.stdout is None or not sys.stdout.isatty():
        return None
    return shutil.get_terminal_size().columns


def format_grid(names: Column, columns: Sequence[Column], max_width: int | None) -> str:
    """Return the table. Columns that do not fit go on in a block below, beside the names again."""
    if max_width is None or _total_width([names, *columns]) <= max_width:
        return _format_block([names, *columns])
    names = _cut(names, max_width // 2)
    blocks = [[names]]
    for whole_column in columns:
        column = _cut(whole_column, max_width - names.width - len(_GAP))
        if len(blocks[-1]) > 1 and _total_width([*blocks[-1], column]) > max_width:
            blocks.append([names])
        blocks[-1].append(column)
    return "\n\n".join(map(_format_block, blocks))


def _total_width(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _format_block(columns: Sequence[Column]) -> str:
    padded_columns = []
    for column in columns:
        width = column.width
        texts = [*column.heading, *column.cells]
        padded_columns.append([_pad(text, width, column.is_numeric) for text in texts])
    top, *lines = [_GAP.join(row).rstrip() for row in zip(*padded_columns, strict=True)]
    return "\n".join([top, *lines] if top else lines)


def _pad(text: str, width: int, on_the_left: bool) -> str:
    padding = " " * (width - _display_width(text))
    return padding + text if on_the_left else text + padding


def _cut(column: Column, width: int) -> Column:
    """Shorten a column of texts, unless that would make two different ones look the same."""
    if column.is_numeric:
        return column
    cells = [_keep_end(cell, max(width, _MIN_CELL_WIDTH)) for cell in column.cells]
    if len(set(cells)) < len(set(column.cells)):
        return column
    return column._replace(cells=cells)


def _keep_end(text: str, width: int) -> str:
    """Return as much of a text's end as fits, since that is what tells paths apart."""
    if _display_width(text) <= width:
        return text
    while _display_width(text) >= width:
        text = text[1:]
    return f"…{text}"


def _display_width(text: str) -> int:
    """Return how many of a terminal's columns the text takes."""
    width = 0
    for char in text:
        if not unicodedata.combining(char):
            width += 2 if unicodedata.east_asian_width(char) in ("W", "F") else 1
    return width

"""Writes records again in the format that they were read in, as they were or with more columns."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import compress, islice
from typing import Any

import numpy as np

from nce_lm.base.arrays import Array, Booleans
from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import InputConfig
from nce_lm.io.batches import Batch, Columns, Lines, Rows
from nce_lm.io.encodings import Layout
from nce_lm.io.files import Source
from nce_lm.io.records import Opened
from nce_lm.pipelines.cells import as_cell
from nce_lm.pipelines.inner_lines import InnerLines
from nce_lm.pipelines.pipeline import Write


class Output:
    """Takes the records of sources that are alike. With no `write`, it only counts them."""

    def __init__(self, write: Write | None) -> None:
        self.count = 0
        self._write = write
        self._first: Batch | None = None
        self._owed: bytes | None = None  # before the next line, once there has been one
        self._parquet: Any = None

    def add(self, batch: Batch, chosen: Booleans) -> None:
        self.count += int(np.count_nonzero(chosen))
        if not self._write:
            return
        if isinstance(batch, InnerLines):
            batch, chosen = batch.records(chosen)
        if not self._first:
            self._begin(batch, self._write)
        elif self._first.source is not batch.source:
            _refuse_if_unlike(self._first, batch)
        if isinstance(batch, Columns):
            self._parquet.add(batch.table.chosen(chosen))
        elif isinstance(batch, Lines | Rows):
            self._add_lines([*compress(batch.lines, chosen.tolist())], batch.layout, self._write)

    def close(self) -> None:
        if self._parquet:
            self._parquet.close()

    def _begin(self, batch: Batch, write: Write) -> None:
        self._first = batch
        if isinstance(batch, Rows):
            self._add_lines([batch.heading], batch.layout, write)
        elif isinstance(batch, Columns):
            from nce_lm.io.parquet import Writer

            self._parquet = Writer(write, batch.table)

    def _add_lines(self, lines: list[bytes], layout: Layout, write: Write) -> None:
        if lines:
            if self._owed is None:  # the line that had the mark may have gone elsewhere
                self._owed = b"" if lines[0].startswith(layout.mark) else layout.mark
            write(b"".join([self._owed, *lines]))
            # A file's last line may have no end, and must not run into the next file's first.
            self._owed = b"" if lines[-1].endswith(layout.line_ends) else layout.line_ends[0]


def with_columns(batch: Rows | Columns, columns: Mapping[str, Array], empty: Booleans) -> Batch:
    """The `empty` records get empty cells."""
    for name in columns.keys() & _names_of(batch):
        raise NceLmError(
            f"{batch.source.name} already has the column {name!r}. Choose another with --name."
        )
    if isinstance(batch, Columns):
        return replace(batch, table=batch.table.with_columns(columns, empty))
    delimiter, encoding = batch.header.delimiter.decode(), batch.layout.encoding
    width, ends = (
        len(batch.header.names),
        [x.encode(encoding) for x in ("\r\r\n", "\r\n", "\n", "\r", "")],
    )

    if any(name.encode(encoding, "replace").decode(encoding) != name for name in columns):
        raise NceLmError(f"--name cannot be written in {encoding}. Choose another.")

    quoted = partial(as_cell, delimiter=delimiter)

    def extended(line: bytes, cells: int, more: list[str]) -> bytes:
        end = next(end for end in ends if line.endswith(end))
        line = line.removesuffix(end).removesuffix((delimiter * (cells - width)).encode(encoding))
        return (
            line
            + (delimiter * (width - cells) + delimiter.join(["", *more])).encode(
                encoding, "backslashreplace"
            )
            + end
        )

    figures = zip(*(column.tolist() for column in columns.values()), strict=True)
    lines = [
        extended(line, len(cells), ["" if is_empty else quoted(str(x)) for x in row])
        for line, cells, row, is_empty in zip(
            batch.lines, batch.cells, figures, empty, strict=False
        )
    ]
    return replace(
        batch, heading=extended(batch.heading, width, [*map(quoted, columns)]), lines=lines
    )


def refuse_unlike_sources(sources: Iterable[Source], config: InputConfig) -> None:
    starts = (batch for x in sources for batch in islice(Opened(x, config).batches(True), 1))
    first = next(starts, None)
    for batch in starts:
        _refuse_if_unlike(first or batch, batch)


def _names_of(batch: Rows | Columns) -> list[str]:
    return batch.header.names if isinstance(batch, Rows) else list(batch.table.schema.names)


def _refuse_if_unlike(first: Batch, batch: Batch) -> None:
    if (encoding := batch.layout.encoding) != first.layout.encoding:
        cause = f"is in {encoding} and the lines before it in {first.layout.encoding}"
    elif _form_of(first) != _form_of(batch):
        cause = f"has another format or other columns than {first.source.name}"
    else:
        return
    raise NceLmError(
        f"{batch.source.name} {cause}, so one output cannot hold both. With --out DIR, each gets "
        "its own."
    )


def _form_of(batch: Batch) -> tuple[object, ...]:
    if isinstance(batch, Rows):
        return batch.header.delimiter, batch.header.names
    return (batch.table.schema,) if isinstance(batch, Columns) else ()

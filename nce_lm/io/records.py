"""Sources as batches of records, as they arrive: lines, JSON Lines, or the rows of a table. A batch
keeps its records as they were, so that they can be written again.
"""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from nce_lm.base.arrays import Indices
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.progress import task
from nce_lm.base.workers import cached_property
from nce_lm.config.schema import InputConfig
from nce_lm.io.clean import Chunk
from nce_lm.io.cleaning import (
    CHUNK_BYTES,
    MAX_RECORD_BYTES,
    Damage,
    RawChunk,
    clean_quickly,
    clean_record,
    is_clean,
)
from nce_lm.io.delimited import Header, find_header, may_end_open_row, split_rows
from nce_lm.io.files import PARQUET, Layout, Source, open_text, total_size
from nce_lm.io.lookalikes import refuse_json, warn_of_columns

if TYPE_CHECKING:
    from nce_lm.io.parquet import Table

BATCH_BYTES = 1 << 19
MAX_LINE_BYTES = 256 << 20

_SHORT_ROW_BYTES = 1 << 16  # An open row that is shorter than this costs little to split again.

# Gives the part of a line that is to be scored. Its ValueError completes "line 7 …".
Extract = Callable[[bytes], bytes]
# Each record's clean text: no line, one, or a field's several. None if it was skipped.
Texts = list[bytes | None]


@dataclass(frozen=True)
class Batch(ABC):
    source: Source
    layout: Layout
    numbers: Sequence[int]  # each record's line or row, counted from 1

    @abstractmethod
    def contents(self) -> list[bytes]:
        """What each record has to be scored, in UTF-8 but not yet clean."""

    def texts(
        self, config: InputConfig, damage: Damage, tidies: bool = True
    ) -> Iterator[bytes | None]:
        layout = self.table.layout if isinstance(self, Columns) else self.layout
        config = replace(config, encoding=layout.encoding)
        if not isinstance(self, Lines):
            config = replace(config, field=None)
        contents, name = self.contents(), self.source.name
        return iter(
            clean_quickly(contents, config.field, tidies)
            or (
                clean_record(RawChunk(Chunk(data), name, number, config, tidies=tidies), damage)
                for number, data in zip(self.numbers, contents, strict=True)
            )
        )


@dataclass(frozen=True)
class Lines(Batch):
    data: bytes  # byte for byte
    ends: Indices  # of each line

    @cached_property
    def lines(self) -> list[bytes]:
        """With their ends."""
        return [self.data[a:b] for a, b in pairwise([0, *self.ends.tolist()])]

    @property
    def is_clean(self) -> bool:
        is_plain = self.layout.encoding == "utf-8" and len(self.data) <= CHUNK_BYTES
        return is_plain and self.data.endswith(b"\n") and is_clean(self.data)

    def contents(self) -> list[bytes]:
        if self.layout.encoding == "utf-8" and not self.layout.ends_with_cr:
            return self.data.split(b"\n")[: len(self.ends)]
        return [*map(self.layout.to_utf8, self.lines)]


@dataclass(frozen=True)
class Rows(Batch):
    """Of CSV or TSV."""

    header: Header
    heading: bytes  # the header, byte for byte
    lines: list[bytes]  # a row's may be several
    cells: list[list[bytes]]

    def contents(self) -> list[bytes]:
        return [b"".join(row[self.header.column :][:1]) for row in self.cells]

    def texts(
        self, config: InputConfig, damage: Damage, tidies: bool = True
    ) -> Iterator[bytes | None]:
        texts, width = super().texts(config, damage, tidies), len(self.header.names)
        for number, row, text in zip(self.numbers, self.cells, texts, strict=True):
            if not any(row[width:]) and len(row) > min(self.header.column, 1):
                yield text
            elif config.errors == "skip":
                damage.skipped_lines += text is not None
                yield None
            else:
                raise NceLmError(
                    f"{self.source.name}, line {number} has {len(row)} cell{'s' * (len(row) > 1)}, "
                    f"and the header {width}. Put quotes around text that holds "
                    f"{self.header.delimiter.decode()!r} or a line break, or skip such rows with "
                    "--errors skip."
                )


@dataclass(frozen=True)
class Columns(Batch):
    """Of Parquet."""

    table: "Table"

    def contents(self) -> list[bytes]:
        return self.table.cells()


class Opened:
    """A source whose format is known."""

    def __init__(
        self, source: Source, config: InputConfig, is_list: bool = False, warns: bool = True
    ) -> None:
        """An n-best list is lines, whatever its name. If it `warns`, it says when a file that is
        read as plain text looks like a table.
        """
        if config.plain and config.field is not None:
            raise ConfigError("--plain reads lines of text, and --field records. Give only one.")
        self.source, self.config, self._header = source, config, None
        self._stored, self._unpacked, self._used = 0, 0, 1.0
        self.layout, blocks = open_text(source, config, self._count, takes_tables=not is_list)
        self.blocks = map(self._count_unpacked, blocks)
        if not config.plain:
            refuse_json(self.layout.head, source.name, config.field)
        if config.field is not None:
            self._header = find_header(self.layout.head, source.name, config)
        elif warns and not (is_list or config.plain or self.layout is PARQUET):
            warn_of_columns(self.layout.head, source.name)

    @property
    def read(self) -> int:
        """The bytes, as they are stored, of what has been given so far."""
        return int(self._stored * self._used)

    @property
    def is_table(self) -> bool:
        return self.layout is PARQUET or self._header is not None

    def batches(self, is_whole: bool = False) -> Iterator[Batch]:
        """A table gives one even if it has no rows, and all its columns only if it `is_whole`."""
        if self.layout is PARQUET:
            return self._columns(is_whole)
        return self._rows(self._header) if self._header else self._lines()

    def _count(self, size: int) -> None:
        self._stored += size

    def _count_unpacked(self, block: bytes) -> bytes:
        self._unpacked += len(block)
        return block

    def _lines(self) -> Iterator[Lines]:
        number, limit = 1, MAX_LINE_BYTES if self.config.field is None else MAX_RECORD_BYTES
        given = 0
        for data, ends, waiting in _split_lines(self.blocks, self.layout):
            if data:
                self._used = (given := given + len(data)) / self._unpacked
                numbers = range(number, number := number + len(ends))
                yield Lines(self.source, self.layout, numbers, data, ends)
            if waiting > limit:
                raise NceLmError(
                    f"{self.source.name}, line {number} is over the {limit >> 20} MiB limit for a "
                    "line that gets an answer. Split it, or measure it with `nce-lm eval`."
                )

    def _rows(self, header: Header) -> Iterator[Rows]:
        """Yield the rows of a table as they become complete."""
        batches = self._lines()
        lines: list[bytes] = []
        for batch in batches:
            lines += batch.lines
            if len(lines) >= header.lines:
                break
        heading = b"".join(lines[: header.lines])
        waiting = lines[header.lines :]  # the lines that are not yet part of a complete row
        number = 1 + header.lines
        is_whole = False
        while True:
            rows, lines_used = self._split_table(waiting, number, header, heading, is_whole)
            yield rows
            if is_whole:
                return
            number += lines_used
            waiting = waiting[lines_used:]
            waiting_bytes = sum(map(len, waiting))
            if waiting_bytes > MAX_RECORD_BYTES:
                raise NceLmError(
                    f"{self.source.name}, line {number} starts a row of over "
                    f"{MAX_RECORD_BYTES >> 20} MiB, which is the limit. Is a quote left open?"
                )
            more = self._lines_until_row_may_end(batches, header, waiting_bytes)
            is_whole = not more
            waiting += more

    def _lines_until_row_may_end(
        self, batches: Iterator[Lines], header: Header, open_bytes: int
    ) -> list[bytes]:
        """Read on until an open row of that size is worth splitting again. Return [] at the end.

        Splitting it again after every batch would take quadratic time. It is split again when it
        may have ended, when it has passed the limit, and each time that its size has doubled,
        since enough further lines can show that a quote in TSV was only text.
        """
        lines: list[bytes] = []
        size = open_bytes
        for batch in batches:
            lines += batch.lines
            size += len(batch.data)
            if open_bytes < _SHORT_ROW_BYTES or size > min(2 * open_bytes, MAX_RECORD_BYTES):
                break
            if may_end_open_row(self._to_utf8(batch.data), header.delimiter):
                break
        return lines

    def _split_table(
        self, lines: list[bytes], number: int, header: Header, heading: bytes, is_whole: bool
    ) -> tuple[Rows, int]:
        """Return the complete rows in the lines, the first of which has that number, and how many
        lines they take. Blank lines are no rows, and nor are a spreadsheet's empty ones.
        """
        numbers: list[int] = []
        rows = Rows(self.source, self.layout, numbers, header, heading, [], [])
        data = self._to_utf8(b"".join(lines))
        used = 0
        try:
            for count, cells in split_rows(data, header.delimiter, len(header.names), is_whole):
                if any(map(bytes.strip, cells)) or (len(cells) == 1 and b'"' in lines[used]):
                    numbers.append(number + used)
                    rows.lines.append(b"".join(lines[used : used + count]))
                    rows.cells.append(cells)
                used += count
        except ValueError as error:
            raise NceLmError(f"{self.source.name}, line {number + used} {error}.") from None
        return rows, used

    def _to_utf8(self, data: bytes) -> bytes:
        return b"".join(self.layout.blocks_to_utf8(iter([data])))

    def _columns(self, is_whole: bool) -> Iterator[Columns]:
        from nce_lm.io.parquet import read_tables

        with ExitStack() as stack:
            file: Any = self.source.path
            if not self.source.is_file or self.source.packing:  # its index is at its end
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(self.blocks)
            number, self._stored = 1, self.source.size or self._stored
            for table in read_tables(file, self.source.name, self.config, is_whole, BATCH_BYTES):
                self._used = table.share
                numbers = range(number, number := number + len(table.rows))
                yield Columns(self.source, self.layout, numbers, table)


def read_records(
    sources: Sequence[Source],
    config: InputConfig,
    extract: Extract | None = None,
    is_whole: bool = False,
    tidies: bool = True,
    label: str = "Scoring",
) -> Iterator[tuple[Batch, Texts | None]]:
    """Lines that are clean as they stand need no texts. The records before a bad one are all given
    before the error is raised.
    """
    damage = Damage()
    for batch in read_batches(sources, config, label, is_whole, bool(extract)):
        if isinstance(batch, Lines) and not extract and config.field is None and batch.is_clean:
            yield batch, None
            continue
        texts: Texts = []
        try:
            texts += (
                _extracted(batch, extract, config, damage)
                if extract
                else batch.texts(config, damage, tidies)
            )
        finally:
            if texts or not batch.numbers:
                yield batch, texts
    damage.warn(sources)


def read_batches(
    sources: Sequence[Source],
    config: InputConfig,
    label: str,
    is_whole: bool = True,
    is_list: bool = False,
) -> Iterator[Batch]:
    """The whole records that have arrived. Nothing waits for a batch to fill."""
    done = records = 0
    with task(label, total_size(sources)) as update:
        for source in sources:
            for batch in (opened := Opened(source, config, is_list)).batches(is_whole):
                yield batch
                records += len(batch.numbers)
                update(done + opened.read, f"{records:,} lines")
            done += opened.read


def _extracted(
    batch: Batch, extract: Extract, config: InputConfig, damage: Damage
) -> Iterator[bytes | None]:
    config, name = replace(config, encoding=batch.layout.encoding), batch.source.name
    for number, line in zip(batch.numbers, batch.contents(), strict=True):
        try:
            part = extract(line)
        except ValueError as error:
            if config.errors != "skip":
                raise NceLmError(
                    f"{name}, line {number} {error}. --errors skip skips such lines."
                ) from None
            damage.skipped_lines += 1
            yield None
        else:
            yield clean_record(RawChunk(Chunk(part), name, number, config), damage)


def _split_lines(blocks: Iterator[bytes], layout: Layout) -> Iterator[tuple[bytes, Indices, int]]:
    """The lines that each stretch completes, their ends, and the length of the one left open."""
    width = len(layout.line_ends[0])
    unit = np.dtype(f"u{width}")
    line_ends = np.frombuffer(b"".join(layout.line_ends), unit)
    waiting = bytearray()
    for block in blocks:
        for start in range(0, len(block), BATCH_BYTES):
            searched = len(waiting) // width * width
            waiting += block[start : start + BATCH_BYTES]
            codes = np.frombuffer(waiting[searched : len(waiting) // width * width], unit)
            is_end = (codes == line_ends[0]) | (codes == line_ends[-1])
            ends = searched + width * (np.flatnonzero(is_end) + 1)
            data = bytes(waiting[: ends[-1] if len(ends) else 0])
            del waiting[: len(data)]
            yield data, ends, len(waiting)
    if waiting:
        yield bytes(waiting), np.array([len(waiting)]), 0

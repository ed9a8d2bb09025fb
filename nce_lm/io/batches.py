"""Batches of records, in each format that is read: lines, CSV or TSV, and Parquet.

A *record* is what gets one answer: a line of text, a line of JSON, or a row of a table. A batch
keeps its records exactly as they were stored, so that a filter can write them out again.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from nce_lm.base.arrays import Indices
from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.base.properties import cached_property
from nce_lm.config.schema import InputConfig
from nce_lm.io.chunks import Chunk
from nce_lm.io.cleaning import clean_record, try_clean_packed
from nce_lm.io.delimited import Header
from nce_lm.io.encodings import TextFormat
from nce_lm.io.files import Source
from nce_lm.io.packed import PackedTexts
from nce_lm.io.raw_chunks import ErrorCounts, RawChunk
from nce_lm.io.regular_rows import RegularRows

if TYPE_CHECKING:
    from nce_lm.io.parquet import Table

# The clean text of each record, which may have any number of lines, or None if it was skipped.
RecordTexts = Sequence[bytes | None]


@dataclass(frozen=True)
class Batch(ABC):
    """Consecutive records of one source."""

    source: Source
    text_format: TextFormat
    line_numbers: Sequence[int]  # Each record's first line, or its row in Parquet, counted from 1.

    @property
    def has_inner_lines(self) -> bool:
        """Whether its records are really the lines inside other records, as `--lines` has them."""
        return False

    @property
    def num_bytes(self) -> int:
        """About how much memory its records take."""
        return sum(map(len, self.contents()))

    @abstractmethod
    def contents(self) -> list[bytes]:
        """Return each record's line, or the cell with its text, in UTF-8 but not yet clean."""

    def clean_texts(
        self, config: InputConfig, error_counts: ErrorCounts, should_clean: bool = True
    ) -> Iterable[bytes | None]:
        """Return each record's clean text, as `clean_record` gives it.

        If all goes well, they are `PackedTexts`. Otherwise they are cleaned one at a time. A bad
        record then raises NceLmError only when it is reached, so those before it can be answered.
        """
        config = self._config_for_contents(config)
        texts = try_clean_packed(self._packed_contents(), config.field, should_clean)
        if texts is not None:
            return texts
        source_name = self.source.name
        return (
            clean_record(
                RawChunk(Chunk(data), source_name, number, config), error_counts, should_clean
            )
            for number, data in zip(self.line_numbers, self.contents(), strict=True)
        )

    def _packed_contents(self) -> PackedTexts:
        """Return the `contents`, each followed by an LF."""
        return PackedTexts.from_unended(self.contents())

    def _config_for_contents(self, config: InputConfig) -> InputConfig:
        """Return the settings by which to clean the contents, whose field is already extracted."""
        return replace(config, encoding=self.text_format.encoding, field=None)


@dataclass(frozen=True)
class LineBatch(Batch):
    """Lines of plain text or of JSON Lines."""

    data: bytes  # The lines in the source's own encoding, with their line ends.
    ends: Indices  # The offset in `data` just after each line.

    @cached_property
    def raw_records(self) -> list[bytes]:
        """Each line as it was stored, with its line end."""
        return list(PackedTexts(self.data, self.ends))

    @property
    def num_bytes(self) -> int:
        return len(self.data)

    def contents(self) -> list[bytes]:
        if self._is_utf8_with_lf:
            return self.data.split(b"\n")[: len(self.ends)]
        return list(map(self.text_format.to_utf8, self.raw_records))

    @property
    def is_whole_lines_of_utf8(self) -> bool:
        """Whether it is stored as UTF-8, which may yet be invalid, with an LF after every line."""
        return self._is_utf8_with_lf and self.data.endswith(b"\n")

    @property
    def _is_utf8_with_lf(self) -> bool:
        return self.text_format.encoding == "utf-8" and not self.text_format.has_cr_line_ends

    def _packed_contents(self) -> PackedTexts:
        if self.is_whole_lines_of_utf8:
            return PackedTexts(self.data, self.ends)
        return super()._packed_contents()

    def _config_for_contents(self, config: InputConfig) -> InputConfig:
        """Keep the field, since a line of JSON has yet to be parsed."""
        return replace(config, encoding=self.text_format.encoding)


@dataclass(frozen=True)
class CsvBatch(Batch):
    """Rows of CSV or TSV."""

    header: Header
    raw_header: bytes  # The header as it was stored, with any titles above it.
    # Each row as it was stored. One with quoted line breaks has several lines.
    raw_records: list[bytes]
    cells: Sequence[list[bytes]]  # Each row's cells, unquoted and in UTF-8.

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self.raw_records))

    def contents(self) -> list[bytes]:
        if isinstance(self.cells, RegularRows):
            return self.cells.texts.data.split(b"\n")[:-1]
        column = self.header.column
        return [row[column] if column < len(row) else b"" for row in self.cells]

    def clean_texts(
        self, config: InputConfig, error_counts: ErrorCounts, should_clean: bool = True
    ) -> Iterable[bytes | None]:
        """Return each row's clean text, treating a row that does not fit the header as bad."""
        texts = super().clean_texts(config, error_counts, should_clean)
        if isinstance(self.cells, RegularRows):
            return texts
        return self._without_misfits(texts, config, error_counts)

    def _packed_contents(self) -> PackedTexts:
        if isinstance(self.cells, RegularRows):
            return self.cells.texts
        return super()._packed_contents()

    def _without_misfits(
        self, texts: Iterable[bytes | None], config: InputConfig, error_counts: ErrorCounts
    ) -> Iterator[bytes | None]:
        """Yield the rows' texts, but skip or refuse each row that does not fit the header.

        A row may have extra cells if they are empty, and may lack its last cells. But a lone cell
        that is not in the text's column is probably the rest of a row with an unquoted line break.
        """
        num_columns = len(self.header.names)
        min_cells = 1 if self.header.column == 0 else 2
        for number, row, text in zip(self.line_numbers, self.cells, texts, strict=True):
            if len(row) >= min_cells and not any(row[num_columns:]):
                yield text
            elif config.errors == "skip":
                if text is not None:  # Otherwise it has been counted already.
                    error_counts.skipped_lines += 1
                yield None
            else:
                raise self._misfit_error(number, len(row))

    def _misfit_error(self, line_number: int, num_cells: int) -> NceLmError:
        noun = "cells" if num_cells > 1 else "cell"
        return NceLmError(
            f"{self.source.name}, line {line_number} has {num_cells} {noun}, and the header "
            f"{len(self.header.names)}. Put quotes around text that holds "
            f"{self.header.delimiter.decode()!r} or a line break, or skip such rows with "
            f"{option('--errors', 'skip')}."
        )


@dataclass(frozen=True)
class ParquetBatch(Batch):
    """Rows of a Parquet file."""

    table: "Table"

    @property
    def num_bytes(self) -> int:
        return int(self.table.rows.get_total_buffer_size())

    def contents(self) -> list[bytes]:
        return self.table.text_cells()

    def _packed_contents(self) -> PackedTexts:
        if self.table.text_format.encoding == "utf-8":
            return self.table.pack_text_cells()
        return super()._packed_contents()

    def _config_for_contents(self, config: InputConfig) -> InputConfig:
        """Use the encoding of the text's column, since the file as a whole has none."""
        return replace(config, encoding=self.table.text_format.encoding, field=None)

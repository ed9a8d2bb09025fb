"""Writes records in the format that they were read in: lines, CSV, TSV or Parquet.

Lines and rows are copied byte for byte. An output gets one header and one byte-order mark, however
many sources its records come from, so those must all have the same format, encoding and columns.
"""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import TYPE_CHECKING

from nce_lm.base.arrays import Booleans
from nce_lm.base.errors import NceLmError
from nce_lm.config.schema import InputConfig
from nce_lm.io.batches import Batch, CsvBatch, LineBatch, ParquetBatch
from nce_lm.io.encodings import TextFormat
from nce_lm.io.files import Source
from nce_lm.io.records import RecordReader
from nce_lm.pipelines.inner_lines import InnerLines

if TYPE_CHECKING:
    from nce_lm.io import parquet

# A function that takes the next bytes of an output, and passes them on at once.
Write = Callable[[bytes], object]


class RecordWriter:
    """Writes records to one output. If `write` is None, it does nothing."""

    def __init__(self, write: Write | None) -> None:
        self._write = write
        self._first_batch: Batch | None = None
        self._parquet_writer: parquet.ParquetWriter | None = None
        self._has_written_lines = False
        self._missing_line_end = b""  # The end that the last line lacked, if it lacked one.

    def add(self, batch: Batch, is_chosen: Booleans) -> None:
        """Write those of the batch's records that are chosen."""
        if self._write is None:
            return
        if isinstance(batch, InnerLines):
            batch, is_chosen = batch.rebuild_records(is_chosen)

        if self._first_batch is None:
            self._first_batch = batch
            self._write_header(batch, self._write)
        elif batch.source is not self._first_batch.source:
            _refuse_if_unlike(self._first_batch, batch)

        if isinstance(batch, ParquetBatch):
            assert self._parquet_writer
            self._parquet_writer.add(batch.table.select_rows(is_chosen))
        else:
            assert isinstance(batch, LineBatch | CsvBatch)
            lines = list(compress(batch.raw_records, is_chosen.tolist()))
            self._write_lines(lines, batch.text_format, self._write)

    def close(self) -> None:
        """Finish the output. Parquet cannot be read without its footer."""
        if self._parquet_writer:
            self._parquet_writer.close()

    def _write_header(self, batch: Batch, write: Write) -> None:
        if isinstance(batch, CsvBatch) and batch.raw_header:
            self._write_lines([batch.raw_header], batch.text_format, write)
        elif isinstance(batch, ParquetBatch):
            from nce_lm.io import parquet

            self._parquet_writer = parquet.ParquetWriter(write, batch.table)

    def _write_lines(self, lines: list[bytes], text_format: TextFormat, write: Write) -> None:
        if not lines:
            return
        if self._has_written_lines:
            prefix = self._missing_line_end
        elif lines[0].startswith(text_format.byte_order_mark):
            prefix = b""
        else:  # The mark was on the source's first line, which has not come to this output.
            prefix = text_format.byte_order_mark
        write(b"".join([prefix, *lines]))
        self._has_written_lines = True
        # A file's last line may have no end, and must not run into the next file's first.
        has_line_end = lines[-1].endswith(text_format.line_ends)
        self._missing_line_end = b"" if has_line_end else text_format.line_ends[0]


def refuse_unlike_sources(sources: Iterable[Source], config: InputConfig) -> None:
    """Read the start of each source, and raise NceLmError unless one output can hold them all."""
    first_batch = None
    for source in sources:
        batch = next(RecordReader(source, config).batches(all_columns=True), None)
        if first_batch is None:
            first_batch = batch
        elif batch is not None:
            _refuse_if_unlike(first_batch, batch)


def _refuse_if_unlike(first: Batch, batch: Batch) -> None:
    if batch.text_format.encoding != first.text_format.encoding:
        cause = (
            f"is in {batch.text_format.encoding} and the lines before it in "
            f"{first.text_format.encoding}"
        )
    elif _table_structure(first) != _table_structure(batch):
        cause = f"has another format or other columns than {first.source.name}"
    else:
        return
    raise NceLmError(
        f"{batch.source.name} {cause}, so one output cannot hold both. With --out DIR, each gets "
        "its own."
    )


def _table_structure(batch: Batch) -> tuple[object, ...]:
    """Return something that is equal for two batches if they have the same format and columns."""
    if isinstance(batch, CsvBatch):
        return batch.header.delimiter, batch.header.names
    if isinstance(batch, ParquetBatch):
        return (batch.table.schema,)
    return ()

"""Adds columns to a batch of CSV, TSV or Parquet, and leaves its own cells as they were stored."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from nce_lm.base.arrays import Array, Booleans
from nce_lm.base.errors import NceLmError
from nce_lm.io.batches import Batch, CsvBatch, ParquetBatch
from nce_lm.pipelines.output.escaping import escape_cell

# A row's line end is the first of these that it ends with. A file's last row may have none.
_LINE_ENDS = ("\r\r\n", "\r\n", "\n", "\r", "")


def add_columns(
    batch: CsvBatch | ParquetBatch, columns: Mapping[str, Array], is_empty: Booleans
) -> Batch:
    """Return the batch with those columns after its own. The rows marked empty get empty cells."""
    old_names = batch.header.names if isinstance(batch, CsvBatch) else batch.table.schema.names
    for name in columns:
        if name in old_names:
            raise NceLmError(
                f"{batch.source.name} already has the column {name!r}. Choose another with --name."
            )
    if isinstance(batch, ParquetBatch):
        return replace(batch, table=batch.table.with_columns(columns, is_empty))
    return _add_to_rows(batch, columns, is_empty)


def split_line_end(line: bytes, encoding: str) -> tuple[bytes, bytes]:
    """Return a stored line or row without its line end, and that line end."""
    line_end = next(end for end in _encode_line_ends(encoding) if line.endswith(end))
    return line.removesuffix(line_end), line_end


@cache
def _encode_line_ends(encoding: str) -> list[bytes]:
    return [end.encode(encoding) for end in _LINE_ENDS]


def _add_to_rows(batch: CsvBatch, columns: Mapping[str, Array], is_empty: Booleans) -> CsvBatch:
    delimiter = batch.header.delimiter.decode()
    encoding = batch.text_format.encoding
    num_columns = len(batch.header.names)
    if any(name.encode(encoding, "replace").decode(encoding) != name for name in columns):
        raise NceLmError(f"--name cannot be written in {encoding}. Choose another.")

    def append_cells(row: bytes, num_cells: int, new_cells: list[str]) -> bytes:
        """Return a stored row with the new cells before its line end, and under their names."""
        row, line_end = split_line_end(row, encoding)
        if num_cells > num_columns:  # The row has empty cells beyond the header's.
            row = row.removesuffix((delimiter * (num_cells - num_columns)).encode(encoding))
        missing_cells = [""] * max(num_columns - num_cells, 0)
        addition = delimiter + delimiter.join(missing_cells + new_cells)
        return row + addition.encode(encoding, "backslashreplace") + line_end

    new_rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    lines = []
    for line, old_cells, figures, has_no_figures in zip(
        batch.raw_records, batch.cells, new_rows, is_empty.tolist(), strict=False
    ):
        if has_no_figures:
            new_cells = [""] * len(figures)
        else:
            new_cells = [escape_cell(str(figure), delimiter) for figure in figures]
        lines.append(append_cells(line, len(old_cells), new_cells))

    if not batch.raw_header:  # The table has none.
        return replace(batch, raw_records=lines)
    new_names = [escape_cell(name, delimiter) for name in columns]
    return replace(
        batch, raw_header=append_cells(batch.raw_header, num_columns, new_names), raw_records=lines
    )

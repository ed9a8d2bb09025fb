"""Reads a second field of each record, beside its text: its labels, or the text's partner."""

import json
from contextlib import suppress
from typing import Any

from nce_lm.io.batches import Batch, CsvBatch, ParquetBatch
from nce_lm.io.delimited import find_column


def records_as_mappings(batch: Batch, field: str) -> list[Any]:
    """Return a mapping for each record, in which that field can be looked up.

    Of a table, only the field's column is decoded. If the table has no such column, the mappings
    have all the columns' names and no values, so that a message can list them.
    """
    if isinstance(batch, ParquetBatch):
        return _parquet_rows_as_mappings(batch, field)
    if isinstance(batch, CsvBatch):
        return _csv_rows_as_mappings(batch, field)
    return [_parse_json(record) for record in batch.contents()]


def class_names(batch: Batch, field: str) -> list[str] | None:
    """Return the names that a field's numbers stand for, if the file has them."""
    return batch.table.class_names(field) if isinstance(batch, ParquetBatch) else None


def _parquet_rows_as_mappings(batch: ParquetBatch, field: str) -> list[Any]:
    rows = batch.table.rows
    names = batch.table.schema.names
    # A field such as meta.tags may lie inside the column meta.
    wanted_names = [name for name in names if field == name or field.startswith(f"{name}.")]
    if not wanted_names:
        return [dict.fromkeys(names)] * len(rows)
    to_utf8 = batch.table.text_format.to_utf8
    return [
        {name: to_utf8(value) if isinstance(value, bytes) else value for name, value in row.items()}
        for row in rows.select(wanted_names).to_pylist()
    ]


def _csv_rows_as_mappings(batch: CsvBatch, field: str) -> list[Any]:
    column = find_column(field, batch.header.names, batch.source.name)
    if column is None:
        return [dict.fromkeys(batch.header.names)] * len(batch.cells)
    return [{field: row[column] if column < len(row) else b""} for row in batch.cells]


def _parse_json(record: bytes) -> Any:
    """Parse a record leniently. Any damage was reported or skipped when its text was extracted."""
    with suppress(ValueError, RecursionError):
        return json.loads(record.decode("utf-8-sig", "replace"), strict=False)
    return {}

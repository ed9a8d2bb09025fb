"""The formats `jsonl` and `records`, which give each record back with its figures added.

`records` keeps the input's own format, so a table gets more columns (columns.py). `jsonl` turns
every record into JSON. The figures are spliced into a JSON record's text before its closing brace,
since parsing the record and writing it again would change its numbers and its escapes.
"""

import json
from collections.abc import Iterator
from contextlib import closing, suppress

import msgspec
import numpy as np

from nce_lm.base.errors import NceLmError
from nce_lm.io.batches import Batch, CsvBatch, LineBatch, ParquetBatch
from nce_lm.io.encodings import TextFormat
from nce_lm.io.fields import parse_lenient_json
from nce_lm.pipelines.output.writers import RecordWriter, Write
from nce_lm.pipelines.score.columns import add_columns
from nce_lm.pipelines.score.figures import BatchFigures


def json_lines(batches: Iterator[BatchFigures], key: str | None) -> Iterator[str]:
    """Yield each batch's records with their figures under `key`, or without it the figures alone.

    A record that was skipped becomes `null`.
    """
    for figures in batches:
        lines: list[str] = []
        try:
            if key is None:
                lines.extend(json.dumps(entry) + "\n" for entry in figures.as_objects())
            else:
                lines.extend(_annotate_json(figures, key, keep_every_line=False))
        finally:
            # After an error, `extend` has kept the lines before it, and they are still written.
            yield "".join(lines)


def write_annotated_records(batches: Iterator[BatchFigures], key: str, write: Write) -> None:
    """Write every record in its own format, with its figures added under the name `key`."""
    with closing(RecordWriter(write)) as writer:
        for figures in batches:
            every_record = np.ones(len(figures.is_skipped), bool)
            writer.add(_annotate_batch(figures, key), every_record)


def _annotate_batch(figures: BatchFigures, key: str) -> Batch:
    batch = figures.batch
    if isinstance(batch, CsvBatch | ParquetBatch):
        columns = {
            f"{key}_{name.replace('.', '_')}": column for name, column in figures.columns.items()
        }
        return add_columns(batch, columns, figures.is_skipped)
    lines = [line.encode() for line in _annotate_json(figures, key, keep_every_line=True)]
    ends = np.cumsum(list(map(len, lines)))
    return LineBatch(batch.source, TextFormat("utf-8"), batch.line_numbers, b"".join(lines), ends)


def _annotate_json(figures: BatchFigures, key: str, keep_every_line: bool) -> Iterator[str]:
    """Yield each record as a line of JSON with its figures added. Raise NceLmError if it has `key`.

    With `keep_every_line`, a blank line stays blank, and a skipped record stays, with null for its
    figures if it is an object. Otherwise the first becomes an object, and the second `null`.
    """
    batch = figures.batch
    quoted_key = json.dumps(key)
    records = zip(batch.line_numbers, _records_as_json(batch), figures.as_objects(), strict=False)
    for number, record, record_figures in records:
        is_skipped = record_figures is None
        entry = f"{quoted_key}: {json.dumps(record_figures)}"
        if is_skipped and not keep_every_line:
            yield "null\n"
        elif not record:
            yield "\n" if keep_every_line else f"{{{entry}}}\n"
        elif not is_skipped and key not in record and "\\u" not in record:
            # This is the usual case. The record cannot have the key, so it need not be parsed.
            yield f"{record[:-1]}, {entry}}}\n"
        else:
            old_keys = _top_level_keys(record)
            if old_keys is None:
                yield f"{record}\n"
            elif key in old_keys:
                raise NceLmError(
                    f"{batch.source.name}, line {number} already has the key {key!r}. Choose "
                    "another with --name."
                )
            else:
                separator = ", " if old_keys else ""
                yield f"{record[:-1]}{separator}{entry}}}\n"


def _top_level_keys(record: str) -> list[str] | None:
    """Return the keys of a JSON object, or None if the text is not one."""
    with suppress(ValueError, RecursionError):
        fields = parse_lenient_json(record)
        if isinstance(fields, dict):
            return list(fields)
    return None


def _records_as_json(batch: Batch) -> Iterator[str]:
    """Yield each record as JSON text, with no white space around it."""
    if isinstance(batch, ParquetBatch):
        return _parquet_as_json(batch)
    if isinstance(batch, CsvBatch):
        return _rows_as_json(batch)
    # NUL is never text, so it is made invalid, and becomes U+FFFD as in cleaning.
    lines = (line.replace(b"\0", b"\xff").decode(errors="replace") for line in batch.contents())
    return (line.lstrip("\ufeff").strip() for line in lines)


def _parquet_as_json(batch: ParquetBatch) -> Iterator[str]:
    try:
        records = list(map(msgspec.json.encode, batch.table.rows.to_pylist()))
    except (OverflowError, TypeError, ValueError) as error:
        raise NceLmError(
            f"{batch.source.name} has a value that JSON cannot hold ({error}). Use --format "
            "records, which writes Parquet."
        ) from None
    return map(bytes.decode, records)


def _rows_as_json(batch: CsvBatch) -> Iterator[str]:
    """Yield each row as an object. A column that repeats a name gets its index added to it."""
    names = batch.header.names
    keys = [
        f"{name}.{index}" if name in names[:index] else name for index, name in enumerate(names)
    ]
    for row in batch.cells:
        cells = [cell.decode(errors="replace") for cell in row]
        yield json.dumps(dict(zip(keys, cells, strict=False)))

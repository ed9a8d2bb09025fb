"""The formats `jsonl` and `records`, which give each record back with its figures added.

`records` keeps the input's own format, so a table gets more columns (columns.py). `jsonl` turns
every record into JSON. The figures are spliced into a JSON record's text before its closing brace,
since parsing the record and writing it again would change its numbers and its escapes.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress

import msgspec
import numpy as np

from nce_lm import core
from nce_lm.base.errors import NceLmError
from nce_lm.io.batches import Batch, CsvBatch, LineBatch, ParquetBatch
from nce_lm.io.encodings import TextFormat
from nce_lm.io.fields import parse_lenient_json
from nce_lm.io.json_lines import are_lines_in_braces
from nce_lm.io.packed import PackedTexts
from nce_lm.pipelines.output.writers import RecordWriter, Write
from nce_lm.pipelines.score.columns import add_columns
from nce_lm.pipelines.score.figures import BatchFigures

_ESCAPE_OF_ASCII = re.compile(rb"\\u00[0-7]")


def json_lines(batches: Iterator[BatchFigures], key: str | None) -> Iterator[bytes]:
    """Yield each batch's records with their figures under `key`, or without it the figures alone.

    A record that was skipped becomes `null`.
    """
    for figures in batches:
        lines: list[bytes] = []
        try:
            if key is None:
                lines = [entry + b"\n" for entry in figures.as_json()]
            else:
                lines.extend(_annotate_json(figures, key, keep_every_line=False))
        finally:
            # After an error, `extend` has kept the lines before it, and they are still written.
            yield b"".join(lines)


def write_annotated_records(batches: Iterator[BatchFigures], key: str, write: Write) -> None:
    """Write every record in its own format, with its figures added under the name `key`."""
    with closing(RecordWriter(write)) as writer:
        for figures in batches:
            every_record = np.ones(len(figures.is_skipped), bool)
            writer.add(annotate_batch(figures, key), every_record)


def annotate_batch(figures: BatchFigures, key: str) -> Batch:
    """Return the records in their own format, with their figures added under the name `key`."""
    batch = figures.batch
    if isinstance(batch, CsvBatch | ParquetBatch):
        columns = {
            f"{key}_{name.replace('.', '_')}": column for name, column in figures.columns.items()
        }
        return add_columns(batch, columns, figures.is_skipped)
    lines = PackedTexts.from_texts(list(_annotate_json(figures, key, keep_every_line=True)))
    return LineBatch(batch.source, TextFormat("utf-8"), batch.line_numbers, lines.data, lines.ends)


def _annotate_json(figures: BatchFigures, key: str, keep_every_line: bool) -> Iterable[bytes]:
    """Return each record as a line of JSON with its figures. Raise NceLmError if it has `key`.

    With `keep_every_line`, a blank line stays blank, and a skipped record stays, with null for its
    figures if it is an object. Otherwise the first becomes an object, and the second `null`.
    """
    batch = figures.batch
    if not (isinstance(batch, LineBatch) and _are_ordinary(batch, key)) or figures.is_skipped.any():
        return map(str.encode, _annotate_with_care(figures, key, keep_every_line))
    before_figures = f", {json.dumps(key)}: ".encode()
    return [
        b"".join((record.rstrip()[:-1], before_figures, record_figures, b"}\n"))
        for record, record_figures in zip(batch.raw_records, figures.as_json(), strict=False)
    ]


def _are_ordinary(batch: LineBatch, key: str) -> bool:
    """Return whether the batch is JSON Lines that need no mending, and cannot have the key."""
    if not batch.is_whole_lines_of_utf8:
        return False
    data = batch.data
    if not key.isascii() or key.encode() in data or _has_escape_of_ascii(data):
        return False
    is_valid = core.is_utf8(data) and b"\0" not in data
    return is_valid and are_lines_in_braces(PackedTexts(data, batch.ends))


def _has_escape_of_ascii(data: bytes) -> bool:
    return b"\\" in data and _ESCAPE_OF_ASCII.search(data) is not None


def _annotate_with_care(figures: BatchFigures, key: str, keep_every_line: bool) -> Iterator[str]:
    """Do as `_annotate_json` does, for records of any kind, and one at a time."""
    batch = figures.batch
    quoted_key = json.dumps(key)
    records = zip(batch.line_numbers, _records_as_json(batch), figures.as_json(), strict=False)
    for number, record, record_figures in records:
        is_skipped = record_figures == b"null"
        entry = f"{quoted_key}: {record_figures.decode()}"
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

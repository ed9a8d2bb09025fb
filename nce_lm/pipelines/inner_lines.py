"""`filter --lines`, which keeps or drops each line inside a record's text.

`InnerLines` presents the lines of a batch of records as a batch of their own, so that they are
scored and ranked as any records are. Afterwards it rebuilds the records with only the chosen lines.
A record's other fields stay as they were, and so do the blank lines between its paragraphs.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from nce_lm.base.arrays import Array, Booleans
from nce_lm.config.schema import InputConfig
from nce_lm.io.batches import Batch, CsvBatch, LineBatch, ParquetBatch, RecordTexts
from nce_lm.io.cleaning import clean_line
from nce_lm.io.fields import edit_texts, find_field_span
from nce_lm.io.raw_chunks import ErrorCounts

# For each record that is to lose some of its lines, by its index in the batch: which lines stay.
_Edits = dict[int, list[bool]]


@dataclass(frozen=True)
class InnerLines(Batch):
    """The lines inside a batch of records. `line_numbers` has the number of each line's record.

    A record that has no text, or that was skipped, counts as one line.
    """

    records: Batch
    field: str  # The records' field that holds the text.
    clean_lines: RecordTexts

    @classmethod
    def from_records(cls, records: Batch, texts: RecordTexts, field: str) -> "InnerLines":
        """Split the records' clean texts into lines. The texts stop at an unreadable record."""
        numbers: list[int] = []
        clean_lines: list[bytes | None] = []
        for number, text in zip(records.line_numbers, texts, strict=False):
            lines = io.BytesIO(text).readlines() if text else [text]
            numbers += [number] * len(lines)
            clean_lines += lines
        return cls(records.source, records.text_format, numbers, records, field, clean_lines)

    @property
    def has_inner_lines(self) -> bool:
        return True

    def contents(self) -> list[bytes]:
        return [line or b"" for line in self.clean_lines]

    def clean_texts(
        self, config: InputConfig, error_counts: ErrorCounts, should_clean: bool = True
    ) -> Iterator[bytes | None]:
        return iter(self.clean_lines)

    def split_by_record(self, entries: Array) -> list[Array]:
        """Return an array for each record, given one with an entry for each line."""
        record_starts = np.flatnonzero(np.diff(self.line_numbers, prepend=0))
        return np.split(entries, record_starts)[1:]  # Nothing comes before the first start.

    def rebuild_records(self, is_chosen: Booleans) -> tuple[Batch, Booleans]:
        """Return the records with only the chosen lines, and which of the records have any.

        A record is left as it was if all its lines are chosen, or none.
        """
        choices = self.split_by_record(is_chosen)
        has_lines = np.array([choice.any() for choice in choices], bool)
        edits = {
            index: choice.tolist()
            for index, choice in enumerate(choices)
            if has_lines[index] and not choice.all()
        }
        if isinstance(self.records, ParquetBatch):
            return _edit_parquet(self.records, edits), has_lines
        if isinstance(self.records, CsvBatch):
            return _edit_rows(self.records, edits), has_lines
        assert isinstance(self.records, LineBatch)
        return _edit_json_lines(self.records, self.field, edits), has_lines


def _edit_parquet(batch: ParquetBatch, edits: _Edits) -> ParquetBatch:
    def edit_row(row: int, value: Any, keys: list[str]) -> Any:
        return _edit_value(value, keys, edits[row]) if row in edits else value

    if batch.table.has_text_in_lists:
        return replace(batch, table=batch.table.with_edited_lists(edit_row))
    cells = batch.contents()
    new_cells = {index: _edit_cell(cells[index], is_kept) for index, is_kept in edits.items()}
    return replace(batch, table=batch.table.with_text_cells(new_cells))


def _edit_rows(batch: CsvBatch, edits: _Edits) -> CsvBatch:
    """Return CSV or TSV in which the edited rows are written anew, with their old line ends."""
    encoding = batch.text_format.encoding
    text_column = batch.header.column
    lines = list(batch.raw_records)
    for index, is_kept in edits.items():
        cells = list(batch.cells[index])
        cells[text_column] = _edit_cell(cells[text_column], is_kept)
        old_row = lines[index].decode(encoding, "replace")
        line_end = old_row[len(old_row.rstrip("\r\n")) :]
        new_row = _join_cells(cells, batch.header.delimiter) + line_end
        lines[index] = new_row.encode(encoding, "backslashreplace")
    return replace(batch, raw_records=lines)


def _edit_json_lines(batch: LineBatch, field: str, edits: _Edits) -> LineBatch:
    """Return JSON Lines in which only the edited fields are replaced, and no other byte."""
    encoding = batch.text_format.encoding
    lines = list(batch.raw_records)
    for index, is_kept in edits.items():
        record = lines[index].decode(encoding, "replace")
        start, end, keys = find_field_span(record, field)
        old_literal = record[start:end]
        value = _edit_value(json.loads(old_literal, strict=False), keys, is_kept)
        new_literal = json.dumps(value, ensure_ascii=old_literal.isascii())
        record = record[:start] + new_literal + record[end:]
        lines[index] = record.encode(encoding, "backslashreplace")
    return replace(batch, data=b"".join(lines), ends=np.cumsum(list(map(len, lines))))


def _edit_value(value: Any, keys: list[str], is_kept: list[bool]) -> Any:
    """Return a text, or a list of messages, with only some lines. An emptied message is removed."""
    choices = iter(is_kept)

    def edit(text: str) -> str | None:
        num_lines = sum(map(_is_line, text.split("\n")))
        own_choices = list(islice(choices, num_lines))
        if all(own_choices):
            return text
        return _edit_text(text, own_choices) if any(own_choices) else None

    return edit_texts(value, keys, edit)


def _is_line(text: str) -> bool:
    return bool(clean_line(text.replace("\0", " ")))


def _edit_cell(cell: bytes, is_kept: list[bool]) -> bytes:
    # NUL is never text, so it is made invalid, and becomes U+FFFD as in cleaning.
    text = cell.replace(b"\0", b"\xff").decode(errors="replace")
    return _edit_text(text, is_kept).encode()


def _edit_text(text: str, is_kept: list[bool]) -> str:
    """Return the text with only some of its lines. `is_kept` has an entry for each non-blank one.

    A *gap* is the line ends and blank lines between two lines. Two lines that stay get the longest
    of the gaps that were between them, so that paragraphs stay apart.
    """
    lines: list[str] = []
    gaps = [""]  # gaps[i] comes before lines[i], and the last gap ends the text.
    for piece in re.split(r"(\r?\n)", text):
        if _is_line(piece):
            lines.append(piece)
            gaps.append("")
        else:
            gaps[-1] += piece

    kept_indices = np.flatnonzero(is_kept).tolist()
    pieces = [gaps[0], lines[kept_indices[0]]]
    for previous, index in pairwise(kept_indices):
        pieces.append(max(gaps[previous + 1 : index + 1], key=len))
        pieces.append(lines[index])
    pieces.append(gaps[-1])
    return "".join(pieces)


def _join_cells(cells: list[bytes], delimiter: bytes) -> str:
    """Return a row of CSV or TSV, with quotes only around the cells that need them."""
    needs_quotes = re.compile(rb'["\r\n%b]' % re.escape(delimiter)).search
    quoted = [b'"%b"' % cell.replace(b'"', b'""') if needs_quotes(cell) else cell for cell in cells]
    return delimiter.join(quoted).decode(errors="replace")

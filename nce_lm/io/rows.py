"""Gathers the lines of CSV or TSV into rows, as they arrive.

A quoted cell may contain line breaks, so a row can begin in one batch of lines and end in a later
one. The lines of such an *open row* wait until the rest has come.
"""

from collections.abc import Iterator

from nce_lm.base.errors import NceLmError
from nce_lm.io.batches import CsvBatch, LineBatch
from nce_lm.io.delimited import Header, may_end_open_row, split_rows
from nce_lm.io.encodings import TextFormat
from nce_lm.io.files import Source
from nce_lm.io.raw_chunks import MAX_RECORD_BYTES
from nce_lm.io.regular_rows import RegularRows

_SHORT_ROW_BYTES = 1 << 16  # An open row that is shorter than this costs little to split again.


class RowReader:
    """Turns the batches of lines of one table into batches of rows."""

    def __init__(
        self,
        source: Source,
        text_format: TextFormat,
        header: Header,
        line_batches: Iterator[LineBatch],
    ) -> None:
        self._source = source
        self._text_format = text_format
        self._header = header
        self._line_batches = line_batches

    def batches(self) -> Iterator[CsvBatch]:
        """Yield the rows as they become complete. There is at least one batch, perhaps empty."""
        raw_header, pending_lines = self._read_header()
        line_number = 1 + self._header.num_lines  # The number of the first pending line.
        is_at_end = False
        while True:
            rows, lines_used = self._parse_rows(pending_lines, line_number, raw_header, is_at_end)
            yield rows
            if is_at_end:
                return
            line_number += lines_used
            pending_lines = pending_lines[lines_used:]
            open_row_bytes = sum(map(len, pending_lines))
            if open_row_bytes > MAX_RECORD_BYTES:
                raise NceLmError(
                    f"{self._source.name}, line {line_number} starts a row of over "
                    f"{MAX_RECORD_BYTES >> 20} MiB, which is the limit. Is a quote left open?"
                )
            new_lines = self._read_until_row_may_end(open_row_bytes)
            is_at_end = not new_lines
            pending_lines += new_lines

    def _read_header(self) -> tuple[bytes, list[bytes]]:
        """Return the header as it was stored, and the lines after it that came in its batch."""
        num_lines = self._header.num_lines
        lines: list[bytes] = []
        for batch in self._line_batches:
            lines += batch.raw_records
            if len(lines) >= num_lines:
                break
        return b"".join(lines[:num_lines]), lines[num_lines:]

    def _read_until_row_may_end(self, open_row_bytes: int) -> list[bytes]:
        """Read lines until an open row of that size is worth splitting again. Return [] at the end.

        Splitting it again after every batch would take quadratic time. It is split again when it
        may have ended, when it has passed the limit, and each time that its size has doubled,
        since enough further lines can show that a quote in TSV was only text.
        """
        lines: list[bytes] = []
        size = open_row_bytes
        max_size = min(2 * open_row_bytes, MAX_RECORD_BYTES)
        for batch in self._line_batches:
            lines += batch.raw_records
            size += len(batch.data)
            if open_row_bytes < _SHORT_ROW_BYTES or size > max_size:
                break
            if may_end_open_row(self._to_utf8(batch.data), self._header.delimiter):
                break
        return lines

    def _parse_rows(
        self, lines: list[bytes], first_number: int, raw_header: bytes, is_at_end: bool
    ) -> tuple[CsvBatch, int]:
        """Return the complete rows at the start of the lines, and how many lines they take.

        Blank lines are not rows, and nor are a spreadsheet's rows of empty cells. But `""` alone on
        a line is one, since that is how a table of one column spells an empty cell.
        """
        header = self._header
        data = self._to_utf8(b"".join(lines))
        if regular_rows := RegularRows.try_to_read(data, len(lines), header):
            line_numbers = range(first_number, first_number + len(lines))
            rows = CsvBatch(
                self._source,
                self._text_format,
                line_numbers,
                header,
                raw_header,
                lines,
                regular_rows,
            )
            return rows, len(lines)

        numbers: list[int] = []
        raw_rows: list[bytes] = []
        row_cells: list[list[bytes]] = []
        lines_used = 0
        try:
            for num_lines, cells in split_rows(
                data, header.delimiter, len(header.names), is_at_end
            ):
                has_text = any(map(bytes.strip, cells))
                if has_text or (len(cells) == 1 and b'"' in lines[lines_used]):
                    numbers.append(first_number + lines_used)
                    raw_rows.append(b"".join(lines[lines_used : lines_used + num_lines]))
                    row_cells.append(cells)
                lines_used += num_lines
        except ValueError as error:
            line_number = first_number + lines_used
            raise NceLmError(f"{self._source.name}, line {line_number} {error}.") from None
        rows = CsvBatch(
            self._source, self._text_format, numbers, header, raw_header, raw_rows, row_cells
        )
        return rows, lines_used

    def _to_utf8(self, data: bytes) -> bytes:
        return b"".join(self._text_format.blocks_to_utf8(iter([data])))

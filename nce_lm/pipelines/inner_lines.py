"""`filter --lines`: the lines inside records as records, and the records again without some."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from nce_lm.base.arrays import Booleans
from nce_lm.config.schema import InputConfig
from nce_lm.io.batches import Batch, Columns, Lines, Rows, Texts
from nce_lm.io.cleaning import clean_line
from nce_lm.io.fields import span_of
from nce_lm.io.raw_chunks import Damage


@dataclass(frozen=True)
class InnerLines(Batch):
    """Each has its record's number. A record with no text, or one that was skipped, has one."""

    whole: Batch
    field: str
    clean: Texts

    @classmethod
    def of(cls, batch: Batch, texts: Texts, field: str) -> "InnerLines":
        each = [io.BytesIO(text).readlines() if text else [text] for text in texts]
        numbers = [x for x, lines in zip(batch.numbers, each, strict=False) for _ in lines]
        return cls(batch.source, batch.layout, numbers, batch, field, [x for y in each for x in y])

    def contents(self) -> list[bytes]:
        return [line or b"" for line in self.clean]

    def texts(
        self, config: InputConfig, damage: Damage, tidies: bool = True
    ) -> Iterator[bytes | None]:
        return iter(self.clean)

    def records(self, chosen: Booleans) -> tuple[Batch, Booleans]:
        """With only those lines, and which of them have any. One that has all is as it was."""
        each = np.split(chosen, np.flatnonzero(np.diff(self.numbers, prepend=0)))[1:]
        cut = {at: x.tolist() for at, x in enumerate(each) if x.any() and not x.all()}
        batch, has_any = self.whole, np.array([x.any() for x in each], bool)
        if isinstance(batch, Columns):
            cells = {
                at: _cell_with(x, cut[at]) for at, x in enumerate(batch.contents()) if at in cut
            }
            return replace(batch, table=batch.table.with_cells(cells)), has_any
        assert isinstance(batch, Lines | Rows)
        lines, encoding = [*batch.lines], batch.layout.encoding
        for at, kept in cut.items():
            record = lines[at].decode(encoding, "replace")
            if isinstance(batch, Rows):
                record = _row_with(batch, at, kept) + record[len(record.rstrip("\r\n")) :]
            else:
                start, end = span_of(record, self.field)
                text = _text_with(json.loads(old := record[start:end], strict=False), kept)
                record = (
                    record[:start] + json.dumps(text, ensure_ascii=old.isascii()) + record[end:]
                )
            lines[at] = record.encode(encoding, "backslashreplace")
        if isinstance(batch, Rows):
            return replace(batch, lines=lines), has_any
        return replace(batch, data=b"".join(lines), ends=np.cumsum([*map(len, lines)])), has_any


def _text_with(text: str, kept: list[bool]) -> str:
    """Between two lines that stay is the widest of the gaps that were between them."""
    gaps, lines = [""], list[str]()
    for line in re.split(r"(\r?\n)", text):
        if clean_line(line.replace("\0", " ")):
            lines.append(line)
            gaps.append("")
        else:
            gaps[-1] += line
    places = np.flatnonzero(kept).tolist()
    between = (max(gaps[a + 1 : b + 1], key=len) for a, b in pairwise(places))
    return "".join(map(str.__add__, [gaps[0], *between], (lines[x] for x in places))) + gaps[-1]


def _cell_with(cell: bytes, kept: list[bool]) -> bytes:
    return _text_with(cell.replace(b"\0", b"\xff").decode(errors="replace"), kept).encode()


def _row_with(rows: Rows, at: int, kept: list[bool]) -> str:
    cells, column, delimiter = [*rows.cells[at]], rows.header.column, rows.header.delimiter
    cells[column] = _cell_with(cells[column], kept)
    needs_quotes = re.compile(rb'["\r\n%b]' % re.escape(delimiter)).search
    quoted = (b'"%b"' % x.replace(b'"', b'""') if needs_quotes(x) else x for x in cells)
    return delimiter.join(quoted).decode(errors="replace")

"""Takes the text out of many rows of CSV or TSV at once. This is the fast path for those formats.

A *regular* row is one line that is not blank, and has no CR but in its line end. It has as many
cells as the header, and a cell that starts with a quote ends with one. delimited.py has the rules
for all other rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from nce_lm import core
from nce_lm.base.properties import cached_property
from nce_lm.io.delimited import Header, split_rows
from nce_lm.io.packed import PackedTexts


class RegularRows(Sequence[list[bytes]]):
    """The cells of some regular rows. They are split only on demand.

    `texts` has each row's cell in the text's column, followed by an LF.
    """

    def __init__(self, data: bytes, header: Header, texts: PackedTexts) -> None:
        self._data = data
        self._header = header
        self.texts = texts

    @classmethod
    def try_to_read(cls, data: bytes, num_lines: int, header: Header) -> Self | None:
        """Return the rows in some lines of UTF-8, or None unless all of them are regular."""
        (delimiter,) = header.delimiter
        texts, ends = core.read_regular_rows(data, delimiter, header.column, len(header.names))
        if len(ends) != num_lines:
            return None
        return cls(data, header, PackedTexts(texts.tobytes(), ends))

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[list[bytes]]:
        return iter(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    @cached_property
    def _rows(self) -> list[list[bytes]]:
        header = self._header
        rows = split_rows(self._data, header.delimiter, len(header.names), is_at_end=True)
        return [cells for _, cells in rows]

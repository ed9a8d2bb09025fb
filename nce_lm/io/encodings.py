"""Detects a file's encoding and line ends, and converts its text to UTF-8 with LF."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option
from nce_lm.base.properties import cached_property
from nce_lm.io.lookalikes import refuse_non_text

# The checks of what a file seems to be look at this many of its first bytes or characters.
_INSPECTED_LENGTH = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's, so it must be tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

# With this error handler, each byte that cannot be decoded comes out as 0xFF, which is invalid in
# UTF-8 too. So `--errors` is applied in one place, raw_chunks.py, where line numbers are known.
# Decoding with "surrogateescape" would do much the same, but it fails on UTF-16.
_KEEP_INVALID = "nce-lm-invalid"
codecs.register_error(
    _KEEP_INVALID, lambda error: ("\udcff" * (error.end - error.start), error.end)
)


@dataclass(frozen=True)
class TextFormat:
    """How a source stores its text: its encoding, its byte-order mark and its line ends."""

    encoding: str
    byte_order_mark: bytes = b""  # UTF-8's is not kept, since the text is readable without it.
    has_cr_line_ends: bool = False  # Whether CR alone ends a line, as on classic Mac OS.

    @cached_property
    def line_ends(self) -> tuple[bytes, ...]:
        """The characters that end a line, encoded, with the source's usual one first."""
        characters = ["\r", "\n"] if self.has_cr_line_ends else ["\n"]
        return tuple(character.encode(self.encoding) for character in characters)

    def to_utf8(self, line: bytes) -> bytes:
        """Return one line in UTF-8, without its line end. Invalid bytes stay invalid."""
        if line.endswith(self.line_ends):
            line = line[: -len(self.line_ends[0])]
        if self.encoding == "utf-8":
            return line
        return line.decode(self.encoding, _KEEP_INVALID).encode(errors="surrogateescape")

    def blocks_to_utf8(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Convert blocks, which may be cut anywhere, to UTF-8 with LF line ends."""
        if self.encoding != "utf-8":
            texts = codecs.iterdecode(blocks, self.encoding, _KEEP_INVALID)
            blocks = (text.encode(errors="surrogateescape") for text in texts)
        if self.has_cr_line_ends:
            blocks = (block.replace(b"\r", b"\n") for block in blocks)
        return blocks

    def from_utf8(self, data: bytes) -> bytes:
        """Convert output back to a legacy encoding, so that it matches the user's other files.

        If the source is in any Unicode encoding, the output stays in UTF-8.
        """
        if self.encoding.startswith("utf-"):
            return data
        return data.decode(errors="replace").encode(self.encoding, "replace")


def detect_text_format(
    head: bytes, source_name: str, named_encoding: str, is_pipe: bool
) -> tuple[TextFormat, str]:
    """Return the format of a source that starts with `head`, and that start as text with LF ends.

    A byte-order mark overrides the encoding that the user named. Binary data raises NceLmError.
    """
    if not head:
        return TextFormat("utf-8"), ""
    mark = next((mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark, named_encoding).removesuffix("-sig")
    if not encoding.startswith(("utf-16", "utf-32")):
        refuse_non_text(head[:_INSPECTED_LENGTH], source_name)
    elif not encoding.endswith(("-le", "-be")):
        raise NceLmError(
            f"{source_name} has no byte-order mark. "
            f"Use {option('--encoding', f'{encoding}-le')} or {encoding}-be."
        )
    text = head.decode(encoding, "replace")
    # The head of a pipe is only what has arrived so far, which is too little to judge by.
    has_cr_line_ends = not is_pipe and _ends_lines_with_cr(text)
    text = text[:_INSPECTED_LENGTH]
    if has_cr_line_ends:
        text = text.replace("\r", "\n")
    needed_mark = b"" if encoding == "utf-8" else mark
    return TextFormat(encoding, needed_mark, has_cr_line_ends), text


def _ends_lines_with_cr(text: str) -> bool:
    """Return whether a text has CR, and no LF but in quotes, where a table's cells may hold it."""
    if "\r" not in text:
        return False
    unquoted = "".join(text.split('"')[::2])
    return "\n" not in text or ("\r" in unquoted and "\n" not in unquoted)

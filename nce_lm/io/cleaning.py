"""Turns lines and JSON records, as they were written, into clean text.

*Clean text* is UTF-8 in NFC, with single spaces between words and an LF after every line. It has no
blank lines, no byte-order marks, and no `<s>` or `</s>` at the ends of lines.

`clean_line` has the rules. Most input is clean already, so there are two paths, with one result.
The fast path has the core scan many lines at once for the *doubtful* ones, which cleaning might
change, and cleans only those. It gives up on any bad input. The slow path then goes line by line,
and reports or skips what is bad.
"""

import codecs
import io
import unicodedata
from itertools import accumulate, pairwise
from typing import BinaryIO

import regex

from nce_lm import core
from nce_lm.base.arrays import Integers
from nce_lm.base.errors import NceLmError
from nce_lm.io.chunks import Chunk, split_chunks
from nce_lm.io.fields import parse_field_values
from nce_lm.io.raw_chunks import (
    ErrorCounts,
    RawChunk,
    decode_lines,
    extract_field_lines,
    split_string,
)
from nce_lm.io.symbols import END, START

# Text is cleaned in chunks of this size, which bounds the memory that its copies as strings take.
CHUNK_BYTES = 1 << 20

# The classes of characters for `core.find_lines_to_clean`, which finds the doubtful lines. Besides
# these, it doubts blank lines, extra spaces, and the "s>" of `<s>` and `</s>`.
NEVER_DOUBTFUL = 0
DOUBTFUL_IN_PAIRS = 1  # It makes a line doubtful only if it follows another of its class.
ALWAYS_DOUBTFUL = 2


def clean_line(line: str, opens_line: bool = True, closes_line: bool = True) -> str:
    """Return one line, or a piece of a long one, as clean text with no LF.

    A piece keeps a space at an end where it meets another piece, so that they can be joined.
    """
    if not line.isascii():
        line = unicodedata.normalize("NFC", line.replace("\ufeff", ""))
    # White space other than the space itself is unprintable, so most lines need no splitting.
    has_only_single_spaces = line.isprintable() and "  " not in line
    words = line.strip() if has_only_single_spaces else " ".join(line.split())
    if opens_line:
        words = words.removeprefix(START).lstrip()
    elif line[:1].isspace():
        words = f" {words}"
    if closes_line:
        return words.removesuffix(END).rstrip()
    return f"{words.rstrip()} " if line[-1:].isspace() else words


def clean_lines(lines: list[str]) -> str:
    """Return the lines as clean text, leaving out those that are blank."""
    return "".join([f"{line}\n" for line in map(clean_line, lines) if line])


def clean_string(text: str, name: str) -> bytes:
    """Clean text that comes from a program or the command line. Errors call it by `name`."""
    line = text.strip()
    # This is called for every string that the Python API scores, so the usual case is quick.
    if line.isascii() and line.isprintable() and "  " not in line and "s>" not in line:
        return (line + "\n").encode() if line else b""
    return string_to_utf8(clean_lines(split_string(text)), name)


def string_to_utf8(text: str, name: str) -> bytes:
    """Return a string in UTF-8, with a space for each NUL. Errors call it by `name`."""
    try:
        return text.replace("\0", " ").encode()
    except UnicodeEncodeError:
        raise NceLmError(f"{name} is not valid Unicode. Is it in another encoding?") from None


def is_clean(data: bytes) -> bool:
    """Return whether the lines are certainly clean. This quick test may say no to clean ones."""
    return len(core.find_lines_to_clean(data, _CHARACTER_CLASSES)) == 0


def clean_chunk(raw: RawChunk) -> tuple[Chunk, ErrorCounts]:
    """Return a chunk of lines or of JSON records as clean text, and the errors passed over."""
    data, opens_line, closes_line = raw.chunk
    if opens_line and closes_line:
        field = raw.config.field
        # Plain lines need not be kept apart, so they are all given as one record.
        records = [data[:-1]] if field is None else data.split(b"\n")[:-1]
        texts = try_clean_records(records, field)
        if texts:
            return Chunk(b"".join(texts)), ErrorCounts()
    return _clean_slowly(raw)


def clean_record(
    raw: RawChunk, error_counts: ErrorCounts, should_clean: bool = True
) -> bytes | None:
    """Return one record's clean text, or None if `--errors skip` skips it.

    The text may have any number of lines: a blank record has none, and a field may have several.
    What is passed over is added to `error_counts`. Without `should_clean` the record is only
    decoded, for a model that was trained on text as it stood.
    """
    if should_clean and raw.config.field is None and len(raw.chunk.data) > CHUNK_BYTES:
        text, record_errors = _clean_in_pieces(raw)
    else:
        chunk, record_errors = _clean_slowly(raw, should_clean)
        text = chunk.data
    error_counts.replaced_bytes += record_errors.replaced_bytes
    if record_errors.skipped_lines:
        error_counts.skipped_lines += 1
        return None
    return text


def try_clean_records(
    records: list[bytes], field: str | None, should_clean: bool = True
) -> list[bytes] | None:
    """Return the clean text of each record, by the fast path.

    The records are given without a final LF. With a `field`, each is a JSON object that has its
    text there. Without `should_clean`, the text is only checked to be UTF-8, and loses any
    byte-order mark at its start.

    Return None if there are no records, or if any is very large or has anything wrong with it. The
    caller must then take the slow path, as `clean_record` does.
    """
    try:
        if field is not None:
            records = _extract_fields_quickly(records, field)
        if not records or max(map(len, records)) > 2 * CHUNK_BYTES:
            return None
        texts = [record + b"\n" for record in records]
        data = b"".join(texts)
        doubtful_indices = core.find_lines_to_clean(data, _CHARACTER_CLASSES)
        if len(doubtful_indices) == 0:
            return texts
        if b"\0" in data:  # NUL is valid UTF-8, but the slow path treats it as a bad byte.
            return None
        if not should_clean:
            data.decode()  # This checks that it is valid.
            return [text.removeprefix(codecs.BOM_UTF8) for text in texts]
        return _clean_doubtful_lines(texts, data, doubtful_indices)
    except UnicodeError:
        return None


class ChunkWriter:
    """Writes cleaned chunks to a file, and joins the pieces of long lines back together.

    If any piece of a line was skipped, the whole line is left out, and counts as one skipped line.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.error_counts = ErrorCounts()
        self._line_start = 0  # The offset in the file of the line that is being written.
        self._has_pending_space = False  # A space is written only once a word follows it.
        self._is_skipping_line = False

    def write(self, chunk: Chunk, chunk_errors: ErrorCounts) -> None:
        """Write the next chunk, given the errors that cleaning it passed over."""
        self.error_counts.replaced_bytes += chunk_errors.replaced_bytes
        if chunk.opens_line:
            self._line_start = self.file.tell()
            self._has_pending_space = False
            self._is_skipping_line = False
        if self._is_skipping_line:
            return
        self.error_counts.skipped_lines += chunk_errors.skipped_lines
        if chunk.opens_line and chunk.closes_line:
            self.file.write(chunk.data)
        elif chunk_errors.skipped_lines:  # Take back the earlier pieces of this line.
            self.file.seek(self._line_start)
            self.file.truncate(self._line_start)
            self._is_skipping_line = True
        else:
            self._write_piece(chunk)

    def _write_piece(self, piece: Chunk) -> None:
        if piece.data.startswith(b" "):
            self._has_pending_space = True
        words = piece.data.strip(b" ")
        if words:
            if self._has_pending_space and self._line_has_words():
                self.file.write(b" ")
            self.file.write(words)
            self._has_pending_space = piece.data.endswith(b" ")
        if piece.closes_line and self._line_has_words():
            self.file.write(b"\n")

    def _line_has_words(self) -> bool:
        return self.file.tell() > self._line_start


def _extract_fields_quickly(records: list[bytes], field: str) -> list[bytes]:
    """Return the text in each JSON record's field, or [] if any record lacks it or is not JSON."""
    b"".join(records).decode()  # The parser does not check the UTF-8 of the fields that it skips.
    try:
        return list(map(str.encode, parse_field_values(records, field) or []))
    except TypeError:  # A value is not a string.
        return []


def _clean_doubtful_lines(texts: list[bytes], data: bytes, line_indices: Integers) -> list[bytes]:
    """Return the texts with some lines cleaned, given by index in `data`, the joined texts."""
    lines = io.BytesIO(data).readlines()
    for index in line_indices.tolist():
        line = clean_line(lines[index][:-1].decode())
        lines[index] = f"{line}\n".encode() if line else b""
    boundaries = accumulate((text.count(b"\n") for text in texts), initial=0)
    return [b"".join(lines[start:end]) for start, end in pairwise(boundaries)]


def _clean_slowly(raw: RawChunk, should_clean: bool = True) -> tuple[Chunk, ErrorCounts]:
    """Decode and clean a chunk line by line. Return it with the errors that were passed over."""
    error_counts = ErrorCounts()
    _, opens_line, closes_line = raw.chunk
    lines = decode_lines(raw, error_counts)
    if raw.config.field is not None:
        lines = list(extract_field_lines(lines, raw, error_counts))
    if not should_clean:
        text = "\n".join(lines).removeprefix("\ufeff")
    elif opens_line and closes_line:
        text = clean_lines(lines)
    else:
        text = clean_line(lines[0], opens_line, closes_line)
    return Chunk(text.encode(), opens_line, closes_line), error_counts


def _clean_in_pieces(raw: RawChunk) -> tuple[bytes, ErrorCounts]:
    """Clean a long record a piece at a time, to save memory."""
    file = io.BytesIO()
    writer = ChunkWriter(file)
    for piece in split_chunks([raw.chunk.data, b"\n"], CHUNK_BYTES):
        cleaned, piece_errors = clean_chunk(raw._replace(chunk=piece))
        writer.write(cleaned, piece_errors)
    return file.getvalue(), writer.error_counts


def _classify_characters(first_code: int, end_code: int) -> bytes:
    """Return the class of each code point in a range. The core asks as it meets new characters."""
    may_change_in_nfc = regex.compile(r"[\p{NFC_QC=M}\p{NFC_QC=N}]").match
    classes = bytearray()
    for character in map(chr, range(first_code, end_code)):
        if may_change_in_nfc(character) or not character.isprintable():
            classes.append(ALWAYS_DOUBTFUL)
        elif unicodedata.combining(character):  # NFC may reorder two combining marks.
            classes.append(DOUBTFUL_IN_PAIRS)
        else:
            classes.append(NEVER_DOUBTFUL)
    return bytes(classes)


_CHARACTER_CLASSES = core.CharacterClasses(_classify_characters)

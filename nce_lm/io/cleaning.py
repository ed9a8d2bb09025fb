"""Turns lines and JSON records, as they were written, into clean text.

*Clean text* is UTF-8 in NFC, with single spaces between words and an LF after every line. It has no
blank lines, no byte-order marks, and no `<s>` or `</s>` at the ends of lines.

`clean_line` has the rules. Most input is clean already, so there are two paths, with one result.
On the fast path, the core tidies the white space of many lines at once, and lists those that are
still *doubtful*, which cleaning might change further. Only those go through `clean_line`. That path
gives up on any bad input. The slow path then goes line by line, and reports or skips what is bad.
"""

import codecs
import io
import unicodedata
from typing import BinaryIO

from nce_lm import core
from nce_lm.base.arrays import Indices
from nce_lm.base.errors import NceLmError
from nce_lm.io.chunks import Chunk, split_chunks
from nce_lm.io.packed import PackedTexts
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
WHITE_SPACE = 3  # Cleaning turns it into a space, so it is always doubtful too.

_FIRST_CODE_THAT_NFC_AFFECTS = 0x300
_MIN_CLEANED_AT_ONCE = 8  # Fewer texts, of a dozen words each, are cleaned faster one at a time.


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
        texts = try_clean_packed(PackedTexts.from_lines(data), raw.config.field)
        if texts:
            return Chunk(texts.data), ErrorCounts()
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


def try_clean_packed(
    records: PackedTexts, field: str | None, should_clean: bool = True
) -> PackedTexts | None:
    """Return the clean text of each record, by the fast path.

    Each record ends with an LF. With a `field`, it is a line with a JSON object that has its text
    there. Without `should_clean`, the text is only checked to be UTF-8, and loses any byte-order
    mark at its start.

    Return None if there are no records, or if any is very large or has anything wrong with it. The
    caller must then take the slow path, as `clean_record` does.
    """
    texts: PackedTexts | None = records
    if records and field is not None:
        from nce_lm.io.json_lines import try_extract_texts

        texts = try_extract_texts(records, field)
    if not texts or texts.sizes.max() > 2 * CHUNK_BYTES:
        return None
    if b"\0" in texts.data:  # NUL is valid UTF-8, but the slow path treats it as a bad byte.
        return None
    if not should_clean:
        return _without_byte_order_marks(texts) if core.is_utf8(texts.data) else None
    data, ends, doubtful_lines = core.tidy_white_space(texts.data, texts.ends, _CHARACTER_CLASSES)
    texts = PackedTexts(data.tobytes(), ends, may_have_invisibles=False)
    if len(doubtful_lines) == 0:
        return texts
    try:
        return _clean_doubtful_lines(texts, doubtful_lines)
    except UnicodeError:
        return None


def try_clean_records(records: list[bytes], field: str | None) -> list[bytes] | None:
    """Do as `try_clean_packed` does, for a list of records that are given without a final LF."""
    cleaned = try_clean_packed(PackedTexts.from_unended(records), field)
    return None if cleaned is None else list(cleaned)


def clean_texts(texts: list[bytes]) -> list[bytes]:
    """Clean texts of valid UTF-8: all at once if they are many, and that is possible."""
    cleaned = try_clean_records(texts, None) if len(texts) >= _MIN_CLEANED_AT_ONCE else None
    return cleaned or [clean_string(text.decode(), "a text") for text in texts]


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


def _without_byte_order_marks(texts: PackedTexts) -> PackedTexts:
    if not core.contains(texts.data, codecs.BOM_UTF8):
        return texts
    return PackedTexts.from_texts([text.removeprefix(codecs.BOM_UTF8) for text in texts])


def _clean_doubtful_lines(texts: PackedTexts, line_indices: Indices) -> PackedTexts:
    """Return the texts with some lines cleaned, given by their indices among all the lines."""
    lines = PackedTexts.from_lines(texts.data)
    new_lines = []
    may_have_invisibles = False
    for old_line in lines.select(line_indices):
        line = clean_line(old_line[:-1].decode())
        new_lines.append(f"{line}\n".encode() if line else b"")
        may_have_invisibles |= not (line.isascii() or line.isprintable())
    cleaned = lines.replace(line_indices, new_lines)
    next_lines = lines.offsets.searchsorted(texts.ends)  # The first line after each text.
    return PackedTexts(cleaned.data, cleaned.offsets[next_lines], may_have_invisibles)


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
    characters = "".join(map(chr, range(first_code, end_code)))
    affected_by_nfc = set()
    if end_code > _FIRST_CODE_THAT_NFC_AFFECTS:
        import regex  # It is slow to import, and Latin text does not need it.

        affected_by_nfc = set(regex.findall(r"[\p{NFC_QC=M}\p{NFC_QC=N}]", characters))
    classes = bytearray()
    for character in characters:
        if character.isspace() and character != " ":
            classes.append(WHITE_SPACE)
        elif character in affected_by_nfc or not character.isprintable():
            classes.append(ALWAYS_DOUBTFUL)
        elif unicodedata.combining(character):  # NFC may reorder two combining marks.
            classes.append(DOUBTFUL_IN_PAIRS)
        else:
            classes.append(NEVER_DOUBTFUL)
    return bytes(classes)


_CHARACTER_CLASSES = core.CharacterClasses(_classify_characters)

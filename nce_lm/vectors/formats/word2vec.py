"""Reads and writes the formats of word2vec and GloVe, which have one record for each word.

    text      a header line, "count dim", and then lines such as "king 0.1 -0.2"
    binary    that header, and then each word, a space, `dim` little-endian float32s and a newline
    glove     text with no header

Nothing in a file names its format, so the reader works it out from the first records.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats
from nce_lm.base.errors import NceLmError, log
from nce_lm.base.strings import format_count
from nce_lm.vectors.formats import WordDecoder
from nce_lm.vectors.word_vectors import WordVectors, without_separators

_FLOAT = np.dtype("<f4")
_BLOCK_ROWS = 1024  # Vectors are written this many at a time.
_MAX_RECORD_BYTES = 1 << 22

_HEADER = rb"(\d{1,12})[ \t]+(\d{1,6})[ \t\r]*\n"
_MAX_HEADER_BYTES = 64
_LINES_TO_GUESS_DIM = 20

_TEXT_WORD = rb"(\S+( \S+){0,3}?| )"  # A phrase of up to four words, or one space.
_TEXT_NUMBER = rb"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf)"
# A binary vector will not spell this many numbers by chance.
_CONVINCING_NUMBERS = 8
# These say how much of a file to look at, in order to tell text from binary.
_SAMPLE_BYTES_PER_WORD = 1000
_SAMPLE_BYTES_PER_NUMBER = 32

_ENDS_IN_NUMBER = r"\s[-+]?\d*\.\d+(e\S+)?$"
_FORMAT_ADVICE = "Give a run folder, or a file in word2vec's, GloVe's or fastText's format."


class _Layout(NamedTuple):
    """What the start of a file tells about the rest."""

    declared_count: int | None  # The number of records, if there is a header.
    dim: int
    is_binary: bool


def read_vectors(blocks: Iterator[bytes], path: Path, decode_word: WordDecoder) -> WordVectors:
    """Read a file in any of these formats. Of a repeated word, the first vector is kept."""
    reader = _ByteReader(blocks)
    layout = _read_layout(reader)
    read_records = _binary_records if layout.is_binary else _text_records

    words: dict[str, None] = {}  # An ordered set.
    matrix_bytes = bytearray()
    num_records = 0
    try:
        for word_bytes, vector_bytes in read_records(reader, layout.dim):
            if not core.are_finite_floats(vector_bytes):
                raise ValueError("one of its numbers is not finite")
            num_records += 1
            word = decode_word(word_bytes)
            if word is not None and word not in words:
                words[word] = None
                matrix_bytes += vector_bytes
    except ValueError as error:
        advice = "Download or export it again." if num_records else _FORMAT_ADVICE
        raise NceLmError(
            f"cannot read vector {num_records + 1:,} of {path}: {error}. {advice}"
        ) from None

    _check_words(list(words), num_records, layout, path)
    return WordVectors(list(words), np.frombuffer(matrix_bytes, _FLOAT).reshape(-1, layout.dim))


def encode_vectors(vectors: WordVectors, format: str) -> Iterator[bytes]:
    """Yield the blocks of a file whose format is "text", "binary" or "glove"."""
    if format != "glove":
        yield b"%d %d\n" % vectors.matrix.shape
    for words, matrix in in_blocks(vectors):
        if format == "binary":
            rows = [row.astype(_FLOAT).tobytes() for row in matrix]
        else:
            rows = rows_as_text(matrix, b" ")
        yield b"".join(b"%b %b\n" % record for record in zip(words, rows, strict=True))


def in_blocks(vectors: WordVectors) -> Iterator[tuple[list[bytes], Floats]]:
    """Yield the words as a file has them, with their vectors, a block at a time."""
    for start in range(0, len(vectors.words), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        words = [without_separators(word).encode() for word in vectors.words[block]]
        yield words, vectors.matrix[block]


def rows_as_text(matrix: Floats, separator: bytes) -> list[bytes]:
    """Return each row as decimal numbers of seven significant digits."""
    text = core.format_numbers(matrix.astype(np.float64, order="C"), "g", 7)
    number_ends = np.flatnonzero(text == ord("\n")).reshape(matrix.shape)
    text[number_ends[:, :-1]] = ord(separator)
    return text.tobytes().splitlines()


class _ByteReader:
    """Reads bytes from a stream of blocks, and can look ahead."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._buffer = bytearray()

    def peek(self, size: int) -> bytes:
        """Return the next `size` bytes, or all that are left, without consuming them."""
        while len(self._buffer) < size and self._read_block():
            pass
        return bytes(self._buffer[:size])

    def take(self, size: int) -> bytes:
        """Consume and return the next `size` bytes, or all that are left."""
        data = self.peek(size)
        del self._buffer[:size]
        return data

    def take_through(self, delimiter: bytes) -> bytes:
        """Consume and return the bytes up to and including a delimiter, or all that are left."""
        while (end := self._buffer.find(delimiter)) < 0:
            if not self._read_block():
                return self.take(len(self._buffer))
            if len(self._buffer) > _MAX_RECORD_BYTES and delimiter not in self._buffer:
                raise ValueError("it is far too long")
        return self.take(end + 1)

    def _read_block(self) -> bool:
        """Add a block to the buffer, and return whether there was one."""
        block = next(self._blocks, None)
        if block is None:
            return False
        self._buffer += block
        return True


def _read_layout(reader: _ByteReader) -> _Layout:
    """Consume any byte order mark and header, and look ahead at the first records."""
    if reader.peek(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
        reader.take(len(codecs.BOM_UTF8))
    header = re.match(_HEADER, reader.peek(_MAX_HEADER_BYTES))
    if not header:
        return _Layout(None, _guess_dim(reader.peek(_MAX_RECORD_BYTES)), is_binary=False)
    reader.take(header.end())
    count, dim = map(int, header.groups())
    sample = reader.peek(_SAMPLE_BYTES_PER_WORD + _SAMPLE_BYTES_PER_NUMBER * dim)
    return _Layout(count, dim, is_binary=not _is_text(sample, dim))


def _guess_dim(sample: bytes) -> int:
    """Return the commonest number of fields after a line's first, or the least of those that tie.

    Some words have spaces in them, so one line is not enough to tell.
    """
    lines = sample.split(b"\n", _LINES_TO_GUESS_DIM)[:_LINES_TO_GUESS_DIM]
    votes = Counter(len(line.split()) - 1 for line in lines if line.strip())
    return min(votes, key=lambda dim: (-votes[dim], dim), default=0)


def _is_text(sample: bytes, dim: int) -> bool:
    """Return whether the records after a header are text.

    A binary vector may hold any bytes, so it may look like a number or two. But it will not spell
    out many numbers, nor do so on two lines running.
    """
    lines = [line for line in sample.split(b"\n")[:3] if line.strip()]  # One may be blank.
    if lines and _is_text_record(lines[0], _CONVINCING_NUMBERS):
        return True
    return all(_is_text_record(line, min_numbers=min(dim, 2)) for line in lines[:2])


def _is_text_record(line: bytes, min_numbers: int) -> bool:
    """Return whether a line is a word and then at least that many decimal numbers."""
    pattern = rb"%b([ \t]+%b){%d,}\s*" % (_TEXT_WORD, _TEXT_NUMBER, min_numbers)
    return re.fullmatch(pattern, line, re.IGNORECASE) is not None


def _text_records(reader: _ByteReader, dim: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield each line's word, and its vector as the bytes of float32s."""
    while line := reader.take_through(b"\n"):
        if line.isspace():
            continue
        word, _, numbers = line.partition(b" ")
        vector = core.parse_usual_numbers(numbers)
        is_usual = 0 < len(vector) == dim and word.split() == [word]
        if not is_usual:
            word, vector = _parse_any_line(line, dim)
        yield word, vector.tobytes()


def _parse_any_line(line: bytes, dim: int) -> tuple[bytes, Floats]:
    """Return a line's word and its vector, or raise ValueError."""
    # Some of GloVe's words have spaces in them, so the numbers are counted from the right.
    word, *numbers = line.rsplit(None, max(dim, 1))
    if len(numbers) == dim - 1 and line[:1].isspace():  # The word is itself a space.
        word = line[:1]
        numbers = line.split()
    try:
        with np.errstate(over="ignore"):  # The caller reports the infinity.
            vector = np.array(numbers, _FLOAT)
    except ValueError:
        raise _malformed_line_error(dim) from None
    if not numbers or len(numbers) != dim:
        raise _malformed_line_error(dim)
    return word, vector


def _malformed_line_error(dim: int) -> ValueError:
    return ValueError(f"it is not a word and then {dim if dim > 1 else 'its'} numbers")


def _binary_records(reader: _ByteReader, dim: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield each word, and its vector as the bytes of float32s."""
    vector_size = _FLOAT.itemsize * dim
    # word2vec ends each record with a newline, and gensim does not.
    while word_and_space := reader.take_through(b" ").lstrip(b"\n"):
        vector = reader.take(vector_size)
        if not dim or len(vector) < vector_size:
            raise ValueError("the file ends in the middle of it")
        yield word_and_space[:-1], vector


def _check_words(words: list[str], num_records: int, layout: _Layout, path: Path) -> None:
    """Refuse a file that is empty or incomplete, and warn of words that are lost or suspect."""
    if not words:
        raise NceLmError(f"{path} has no vectors. {_FORMAT_ADVICE}")
    if layout.declared_count not in (None, num_records):
        raise NceLmError(
            f"{path} has {num_records:,} vectors, and its first line says "
            f"{layout.declared_count:,}. Download or export it again, or correct that line."
        )
    num_lost = num_records - len(words)
    if num_lost:
        log.warning(f"left out {format_count(num_lost, 'repeated or unreadable word')} of {path}.")
    # On a line with too many numbers, the first of them have become part of the word.
    suspects = [word for word in words if re.search(_ENDS_IN_NUMBER, word)]
    if suspects:
        log.warning(
            f"{path} has {layout.dim} dimensions, so {suspects[0]!r:.60} is taken for a word."
        )

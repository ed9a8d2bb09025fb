"""Reads word2vec's text and binary files and GloVe's, compressed or not, by their contents."""

import codecs
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nce_lm.corpus.reading.decoding import decompressed
from nce_lm.corpus.reading.sources import find_sources
from nce_lm.errors import NceLmError
from nce_lm.vectors.word_vectors import WordVectors

_MAX_RECORD_BYTES = 1 << 22
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")
_FORMATS = "Give a run folder, or a file in word2vec's text or binary format or in GloVe's."

log = logging.getLogger(__name__)


class _Buffer:
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._data = blocks, bytearray()

    def peek(self, size: int) -> bytes:
        while len(self._data) < size and self._fill():
            pass
        return bytes(self._data[:size])

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        del self._data[:size]
        return data

    def through(self, mark: bytes) -> bytes:
        """Up to and with the mark, or else what is left."""
        while (end := self._data.find(mark)) < 0 and self._fill():
            if len(self._data) > _MAX_RECORD_BYTES and mark not in self._data:
                raise ValueError("it is far too long")
        return self.take(end + 1 or len(self._data))

    def _fill(self) -> bool:
        block = next(self._blocks, None)
        self._data += block or b""
        return block is not None


def read_vectors(path: Path) -> WordVectors:
    (source,) = find_sources([path])
    head, blocks = decompressed(source, source.blocks())
    if head.startswith(_FASTTEXT_MODEL):
        raise NceLmError(f"{path} is a whole fastText model. Give its .vec file instead.")
    data = _Buffer(blocks)
    data.take(len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8))
    words: dict[str, None] = {}
    values, count, read = bytearray(), None, 0
    try:
        if header := re.match(rb"(\d{1,12})[ \t]+(\d{1,6})[ \t\r]*\n", data.peek(64)):
            data.take(header.end())
            count, dim = map(int, header.groups())
        else:
            dim = len(data.peek(_MAX_RECORD_BYTES).lstrip().partition(b"\n")[0].split()) - 1
        is_binary = header and not _is_text(data.peek(1000 + 32 * dim), dim)
        for word, vector in (_binary_records if is_binary else _text_records)(data, dim):
            if not np.isfinite(np.frombuffer(vector, "<f4")).all():
                raise ValueError("one of its numbers is not finite")
            read += 1
            if (text := word.decode(errors="replace")) not in words:
                words[text] = None
                values += vector
    except ValueError as error:
        advice = "Download or export it again." if read else _FORMATS
        raise NceLmError(f"cannot read vector {read + 1:,} of {path}: {error}. {advice}") from None
    if not words:
        raise NceLmError(f"{path} has no vectors. {_FORMATS}")
    if count not in (None, read):
        raise NceLmError(
            f"{path} has {read:,} vectors, and its first line says {count:,}. "
            "Download or export it again, or correct that line."
        )
    if read > len(words):
        log.warning(f"{read - len(words):,} words of {path} are repeats, and the first one counts.")
    return WordVectors(list(words), np.frombuffer(values, "<f4").reshape(-1, dim))


def _is_text(head: bytes, dim: int) -> bool:
    """A binary vector may hold any bytes, but does not spell out numbers line after line."""
    numbers = rb"(?i)\S+([ \t]+[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf)){%d,}\s*"
    lines = [line for line in head.split(b"\n")[:3] if line.strip()][:2]
    if lines and re.fullmatch(numbers % 8, lines[0]):
        return True
    return all(re.fullmatch(numbers % min(dim, 2), line) for line in lines)


def _text_records(data: _Buffer, dim: int) -> Iterator[tuple[bytes, bytes]]:
    while line := data.through(b"\n"):
        if line.isspace():
            continue
        # Some of GloVe's words have spaces in them.
        word, *numbers = line.rsplit(None, max(dim, 1))
        try:
            with np.errstate(over="ignore"):
                vector = np.array(numbers, "<f4")
        except ValueError:
            numbers = []
        if not numbers or len(numbers) != dim or re.search(rb"\s[-+]?\d*\.\d+(e\S+)?$", word):
            raise ValueError(f"it is not a word and then {dim if dim > 1 else 'its'} numbers")
        yield word, vector.tobytes()


def _binary_records(data: _Buffer, dim: int) -> Iterator[tuple[bytes, bytes]]:
    while word := data.through(b" ").lstrip(b"\n"):  # gensim leaves the newline out
        if not dim or len(vector := data.take(4 * dim)) < 4 * dim:
            raise ValueError("the file ends in the middle of it")
        yield word[:-1], vector

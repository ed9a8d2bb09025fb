"""Vectors from a run of any kind, or from a file of word2vec's, GloVe's or fastText's."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from nce_lm.base.errors import NceLmError, log
from nce_lm.config.schema import InputConfig
from nce_lm.io.files import Source, find_sources, mapped, unpack
from nce_lm.io.lookalikes import ARCHIVES
from nce_lm.io.snapshots import unchanged
from nce_lm.storage.exported import is_exported
from nce_lm.storage.fasttext_file import DAMAGE, MAGIC
from nce_lm.storage.finding import find_stored
from nce_lm.vectors import fasttext
from nce_lm.vectors.composing import vectors_of
from nce_lm.vectors.space import WordVectors

_MAX_RECORD_BYTES = 1 << 22
_CUT_WORD_BYTES = 49  # word2vec cuts a word at this length or a greater, even inside a character
_FORMATS = "Give a run folder, or a file in word2vec's, GloVe's or fastText's format."
_IN_GENSIM = "Load it in gensim, and call save_word2vec_format on it, or on its .wv."
_OTHER_FORMATS = (
    *((x, what, "Unpack it, and give one of its files.") for x, what in ARCHIVES.items()),
    (rb"\x80[\x02-\x05]", "a pickle, such as gensim's save writes", _IN_GENSIM),
    (rb"\x93NUMPY", "a numpy array, which has no words", f"Is it part of a model? {_IN_GENSIM}"),
)


def open_vectors(path: Path | None, reading: InputConfig = InputConfig()) -> WordVectors:  # noqa: B008
    """By default, those of the latest run."""
    if not path or path.is_dir() or is_exported(path):
        return vectors_of(find_stored(path))
    (source,) = find_sources([path])
    with unchanged(path, path):
        return _read_file(source, path, reading)


def _read_file(source: Source, path: Path, reading: InputConfig) -> WordVectors:
    head, blocks = unpack(source, source.blocks())
    for pattern, what, advice in _OTHER_FORMATS:
        if re.match(pattern, head, re.DOTALL):
            raise NceLmError(f"{path} is {what}. {advice}")
    if head.startswith(MAGIC):
        return _read_fasttext(source, blocks, reading)
    data = _Buffer(blocks)
    data.take(len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8))
    return _read_records(data, path, reading)


def _read_fasttext(source: Source, blocks: Iterator[bytes], reading: InputConfig) -> WordVectors:
    data = mapped(source, blocks)
    try:
        return fasttext.read_model(data, partial(_decoded, name=source.name, reading=reading))
    except DAMAGE as error:
        raise NceLmError(
            f"cannot read the fastText model {source.name}: {error}. Download it again, or give "
            "its .vec file."
        ) from None


def _read_records(data: "_Buffer", path: Path, reading: InputConfig) -> WordVectors:
    words: dict[str, None] = {}
    values, count, read = bytearray(), None, 0
    try:
        if header := re.match(rb"(\d{1,12})[ \t]+(\d{1,6})[ \t\r]*\n", data.peek(64)):
            data.take(header.end())
            count, dim = map(int, header.groups())
        else:
            dim = _usual_width(data.peek(_MAX_RECORD_BYTES))
        is_binary = header and not _is_text(data.peek(1000 + 32 * dim), dim)
        for word, vector in (_binary_records if is_binary else _text_records)(data, dim):
            if not np.isfinite(np.frombuffer(vector, "<f4")).all():
                raise ValueError("one of its numbers is not finite")
            read += 1
            if (text := _decoded(word, str(path), reading)) is not None and text not in words:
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
    if lost := read - len(words):
        log.warning(f"{lost:,} words of {path} are repeats or unreadable, and are left out.")
    if odd := [word for word in words if re.search(r"\s[-+]?\d*\.\d+(e\S+)?$", word)]:
        log.warning(f"{path} has {dim} dimensions, so {odd[0]!r:.60} is taken for a word.")
    return WordVectors(list(words), np.frombuffer(values, "<f4").reshape(-1, dim))


def _decoded(word: bytes, name: str, reading: InputConfig) -> str | None:
    try:
        return word.decode(reading.encoding)
    except UnicodeDecodeError as error:
        is_cut = error.end == len(word) >= _CUT_WORD_BYTES
        if is_cut or reading.errors != "strict":
            return None if reading.errors == "skip" else word.decode(reading.encoding, "replace")
    raise NceLmError(
        f"{name} has the word {word!r:.60}, which is not {reading.encoding}. Name the file's "
        "encoding with --encoding NAME (such as cp1252), or read on with --errors skip. For "
        "--init-from, export it so first."
    )


def _usual_width(head: bytes) -> int:
    """Some words have spaces in them, so one line cannot tell."""
    lines = head.split(b"\n", 20)[:20]
    widths = Counter(len(line.split()) - 1 for line in lines if line.strip())
    return max(sorted(widths), key=widths.__getitem__, default=0)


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


def _is_text(head: bytes, dim: int) -> bool:
    """A binary vector may hold any bytes, but does not spell out numbers line after line."""
    numbers = (
        rb"(?i)(\S+( \S+){0,3}?| )([ \t]+[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|nan|inf)){%d,}\s*"
    )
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
        if len(numbers) == dim - 1 and line[:1].isspace():  # and some are one
            word, numbers = line[:1], line.split()
        try:
            with np.errstate(over="ignore"):
                vector = np.array(numbers, "<f4")
        except ValueError:
            numbers = []
        if not numbers or len(numbers) != dim:
            raise ValueError(f"it is not a word and then {dim if dim > 1 else 'its'} numbers")
        yield word, vector.tobytes()


def _binary_records(data: _Buffer, dim: int) -> Iterator[tuple[bytes, bytes]]:
    while word := data.through(b" ").lstrip(b"\n"):  # gensim leaves the newline out
        if not dim or len(vector := data.take(4 * dim)) < 4 * dim:
            raise ValueError("the file ends in the middle of it")
        yield word[:-1], vector

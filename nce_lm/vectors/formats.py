"""Vectors from a run of any kind, and in word2vec's and GloVe's files, compressed or not."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.kinds import MIXTURE, WORD_VECTORS
from nce_lm.config.schema import ngram_lengths
from nce_lm.errors import ConfigError, NceLmError, cannot_write, log
from nce_lm.stored.exported import is_exported
from nce_lm.stored.finding import find_run
from nce_lm.stored.run import BEST, Run
from nce_lm.stored.tensors import Arrays
from nce_lm.system import atomic, compressing
from nce_lm.text.clean import SPACE
from nce_lm.text.sources import find_sources, unpack
from nce_lm.text.vocabulary import read_word_list
from nce_lm.vectors.space import Matrix, WordVectors
from nce_lm.vectors.subwords import Subwords

LAYOUTS = "text", "binary", "glove", "projector"

_MAX_RECORD_BYTES = 1 << 22
_FASTTEXT_MODEL = (793712314).to_bytes(4, "little")
_FORMATS = "Give a run folder, or a file in word2vec's text or binary format or in GloVe's."
_BLOCK_ROWS = 1024


def open_vectors(path: Path | None) -> WordVectors:
    """By default, those of the latest run."""
    if path and not (path.is_dir() or is_exported(path)):
        return _read_file(path)
    run = find_run(path, None)
    if run.kind is MIXTURE:
        raise NceLmError(f"{run.path} is a mixture, and has no one table. Name one of its parts.")
    vocabulary = run.vocabulary
    kept = np.delete(np.arange(len(vocabulary)), [vocabulary.end_id, vocabulary.unk_id])
    words = [vocabulary.words[row] for row in kept.tolist()]
    with run.reading(BEST):
        weights = run.tensors(BEST).arrays
        if len(weights["words.weight"]) != len(vocabulary):
            raise ValueError("it does not match vocabulary.tsv")
        if run.kind is WORD_VECTORS:
            return _composed(run, weights, words, kept)
    return WordVectors(words, weights["words.weight"][kept], run.tokenizer.fold_case)


def export(
    model: Path | None,
    layout: str,
    out: Path | None,
    words: str | None,
    write: Callable[[bytes], object],
) -> None:
    """To `out`, or else through `write`. `words` names a list of the only ones to export."""
    _refuse_unfit(out, layout, [model, Path(words) if words else None])
    wanted = None if words is None else read_word_list(words, "--words")
    vectors = open_vectors(model)
    if wanted:
        vectors, missing = vectors.chosen(wanted)
        if not vectors.words:
            raise NceLmError(f"no word of {words} has a vector. Check their case and spelling.")
        if missing:
            log.warning(
                f"{len(missing):,} of the words, such as {missing[0]!r}, have no vector and "
                "are left out. With `vectors train --subwords 3-6`, nearly any word has one."
            )
    if not out:
        for block in _encoded(vectors, layout):
            write(block)
        return
    if layout == "projector":  # with one column, the metadata must have no header
        _save(out / "vectors.tsv", (_lines(_spelt(x, b"\t")) for _, x in _blocks(vectors)))
        _save(out / "metadata.tsv", (_lines(names) for names, _ in _blocks(vectors)))
    else:
        _save(out, _encoded(vectors, layout))
    log.info(f"Wrote {len(vectors.words):,} vectors to {out}")


def _composed(run: Run, weights: Arrays, words: list[str], kept: NDArray[np.intp]) -> WordVectors:
    """Training gives every vector a large common part, which only blurs their cosines."""
    subwords = Subwords(ngram_lengths(run.config.vectors.subwords), weights["ngrams.keys"])
    ngrams = weights["ngrams.weight"]
    table = np.concatenate([weights["words.weight"][kept], ngrams])
    matrix = subwords.bags(words, own_rows=True).means(table)
    matrix += (run.config.vectors.context_weight or 0) * weights["contexts.weight"][kept]
    centre = matrix.mean(0, np.float64).astype(np.float32)
    matrix -= centre

    def guess(unseen: Sequence[str]) -> Matrix:
        means = subwords.bags(unseen, own_rows=False).means(ngrams)
        return np.where(means.any(1, keepdims=True), means - centre, means)

    return WordVectors(words, matrix, run.tokenizer.fold_case, guess if len(ngrams) else None)


def _read_file(path: Path) -> WordVectors:
    (source,) = find_sources([path])
    head, blocks = unpack(source, source.blocks())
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


def _refuse_unfit(out: Path | None, layout: str, inputs: list[Path | None]) -> None:
    if not out and layout == "projector":
        raise ConfigError("--format projector makes two files. Name a folder with --out.")
    if out and out.is_file():
        in_a_run = [path.resolve() for path in Run(out.resolve().parent).files()]
        if out.resolve() in [*in_a_run, *(path.resolve() for path in inputs if path)]:
            raise ConfigError(f"{out} is an input, or one of a run's files. Choose another --out.")


def _save(path: Path, blocks: Iterable[bytes]) -> None:
    """A file is replaced whole or not at all. A pipe or a device is written to."""
    try:
        is_special = path.exists() and not path.is_file()
        path.parent.mkdir(parents=True, exist_ok=True)
        target = nullcontext(path) if is_special else atomic(path.resolve())
        with target as draft, compressing(draft, path.suffix) as file:
            file.writelines(blocks)
    except OSError as error:
        raise cannot_write(path, error) from None


def _encoded(vectors: WordVectors, layout: str) -> Iterator[bytes]:
    """The blocks of a `text`, `binary` or `glove` file."""
    if layout != "glove":
        yield b"%d %d\n" % vectors.matrix.shape
    for words, matrix in _blocks(vectors):
        if layout == "binary":
            rows = [row.astype("<f4").tobytes() for row in matrix]
        else:
            rows = _spelt(matrix, b" ")
        yield b"".join(b"%b %b\n" % record for record in zip(words, rows, strict=True))


def _blocks(vectors: WordVectors) -> Iterator[tuple[list[bytes], Matrix]]:
    for start in range(0, len(vectors.words), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        yield [re.sub(r"\s", SPACE, x).encode() for x in vectors.words[rows]], vectors.matrix[rows]


def _spelt(matrix: Matrix, separator: bytes) -> list[bytes]:
    template = separator.join([b"%.7g"] * matrix.shape[1])
    return [template % tuple(row) for row in matrix.tolist()]


def _lines(lines: list[bytes]) -> bytes:
    return b"\n".join(lines) + b"\n"

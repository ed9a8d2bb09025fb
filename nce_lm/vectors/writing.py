"""The formats that vectors are exported in."""

import re
from collections.abc import Iterator

from nce_lm.corpus.marks import SPACE
from nce_lm.vectors.word_vectors import Matrix, WordVectors

_BLOCK_ROWS = 1024


def encode(vectors: WordVectors, layout: str) -> Iterator[bytes]:
    """The blocks of a `text`, `binary` or `glove` file."""
    if layout != "glove":
        yield b"%d %d\n" % vectors.matrix.shape
    for words, matrix in _blocks(vectors):
        if layout == "binary":
            rows = [row.astype("<f4").tobytes() for row in matrix]
        else:
            rows = _spelt(matrix, b" ")
        yield b"".join(b"%b %b\n" % record for record in zip(words, rows, strict=True))


def projector_files(vectors: WordVectors) -> dict[str, Iterator[bytes]]:
    """With one column, the metadata must have no header."""
    return {
        "vectors.tsv": (_lines(_spelt(matrix, b"\t")) for _, matrix in _blocks(vectors)),
        "metadata.tsv": (_lines(words) for words, _ in _blocks(vectors)),
    }


def _blocks(vectors: WordVectors) -> Iterator[tuple[list[bytes], Matrix]]:
    for start in range(0, len(vectors.words), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        yield [re.sub(r"\s", SPACE, x).encode() for x in vectors.words[rows]], vectors.matrix[rows]


def _spelt(matrix: Matrix, separator: bytes) -> list[bytes]:
    template = separator.join([b"%.7g"] * matrix.shape[1])
    return [template % tuple(row) for row in matrix.tolist()]


def _lines(lines: list[bytes]) -> bytes:
    return b"\n".join(lines) + b"\n"

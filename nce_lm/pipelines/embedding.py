"""`vectors embed`: streams records through an embedder, and writes a vector for each."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Floats
from nce_lm.base.compression import open_compressed
from nce_lm.base.errors import log
from nce_lm.base.workers import map_in_threads
from nce_lm.config.schema import InputConfig
from nce_lm.embedding.table import Embedder
from nce_lm.io.files import Source, total_size
from nce_lm.io.outputs import OutputFile
from nce_lm.io.packed import PackedTexts
from nce_lm.io.records import pack_record_texts, read_records
from nce_lm.vectors.formats.word2vec import rows_as_text

# A block has at most so many numbers, however short its records are.
_MAX_BLOCK_NUMBERS = 1 << 20


class RecordBlock(NamedTuple):
    """Consecutive records of one source."""

    source_name: str
    line_numbers: Sequence[int]
    texts: PackedTexts  # They are clean. That of a record that was skipped is empty.


class EmbeddedBlock(NamedTuple):
    records: RecordBlock
    vectors: Floats  # [records, dim]


def embed_records(
    embedder: Embedder,
    sources: Sequence[Source],
    config: InputConfig,
    threads: int,
    label: str = "Embedding",
) -> Iterator[EmbeddedBlock]:
    """Yield the records with their vectors, in order, under a progress bar with that label."""

    def embed(records: RecordBlock) -> EmbeddedBlock:
        return EmbeddedBlock(records, embedder.embed(records.texts))

    blocks = _read_blocks(sources, config, max(_MAX_BLOCK_NUMBERS // embedder.dim, 1), label)
    # A pipe must not be read ahead, since its writer may be waiting for an answer.
    if threads > 1 and total_size(sources):
        return map_in_threads(embed, blocks, threads)
    return map(embed, blocks)


def _read_blocks(
    sources: Sequence[Source], config: InputConfig, max_records: int, label: str
) -> Iterator[RecordBlock]:
    for batch, clean_texts in read_records(sources, config, label=label):
        texts, _ = pack_record_texts(batch, clean_texts)
        for first in range(0, len(texts), max_records):
            end = min(first + max_records, len(texts))
            yield RecordBlock(
                batch.source.name, batch.line_numbers[first:end], texts.subrange(first, end)
            )


def take_vectors(blocks: Iterator[EmbeddedBlock]) -> Iterator[Floats]:
    """Yield the blocks' vectors. At the end, warn of the records whose vectors are zeros."""
    num_zeros = 0
    first_place = ""
    for records, vectors in blocks:
        # Looking at one number first saves a pass over all the rest.
        candidates = np.flatnonzero(vectors[:, 0] == 0)
        zero_rows = candidates[~vectors[candidates].any(1)]
        if len(zero_rows) and not num_zeros:
            first_place = f"{records.source_name}, line {records.line_numbers[zero_rows[0]]}"
        num_zeros += len(zero_rows)
        yield vectors
    if num_zeros:
        log.warning(
            f"wrote zeros for {num_zeros:,} of the records, as for any that is blank or has no "
            f"known word. The first is {first_place}."
        )


def format_vectors(vectors: Floats, as_json: bool) -> bytes:
    """Return a line for each vector: its numbers between spaces, or else as an array of JSON."""
    if as_json:
        return b"".join(b"[%b]\n" % row for row in rows_as_text(vectors, b","))
    return b"".join(row + b"\n" for row in rows_as_text(vectors, b" "))


def save_vectors(blocks: Iterator[Floats], dim: int, target: OutputFile, as_json: bool) -> None:
    """Write a matrix for numpy if the file's name ends in .npy, and otherwise lines of text."""
    with target.writing() as draft:
        if is_numpy_file(target.path):
            _write_matrix(blocks, dim, draft)
            return
        with open_compressed(draft, target.path.suffix) as file:
            file.writelines(format_vectors(vectors, as_json) for vectors in blocks)


def is_numpy_file(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _write_matrix(blocks: Iterator[Floats], dim: int, path: Path) -> None:
    """Write the rows as they come. numpy pads a header, so that its number of rows can grow."""
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": (0, dim)}
    num_rows = 0
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for vectors in blocks:
            file.write(vectors.data)
            num_rows += len(vectors)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (num_rows, dim)})

"""Reads sources once, on every core, into a temporary file of clean text."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.chunks import Chunk, split_chunks
from nce_lm.corpus.clean_text import CleanText, Span
from nce_lm.corpus.reading.cleaning import Damage, RawChunk, clean
from nce_lm.corpus.reading.decoding import decode
from nce_lm.corpus.reading.sources import Source, total_length
from nce_lm.errors import NceLmError
from nce_lm.progress import SILENT, Progress, Update
from nce_lm.runtime.workers import batched_by_size, parallel_map

CHUNK_BYTES = 1 << 20
MAX_RECORD_BYTES = 64 << 20

log = logging.getLogger(__name__)


@contextmanager
def read(
    sources: Sequence[Source],
    config: InputConfig,
    workers: int = 1,
    progress: Progress = SILENT,
    folder: Path | None = None,
) -> Iterator[tuple[CleanText, Damage]]:
    """Yields the sources' text, a document for each, in a temporary file under `folder`."""
    with tempfile.TemporaryFile(dir=folder) as file:
        writer = Joiner(file)
        with progress.task("Reading", total_length(sources)) as update:
            chunks = _raw_chunks(sources, config, update)
            batches = batched_by_size(chunks, lambda raw: len(raw.chunk.data), CHUNK_BYTES // 2)
            for batch in parallel_map(partial(_clean_batch, config), batches, workers):
                for opens_document, chunk, damage in batch:
                    if opens_document:
                        writer.end_document()
                    writer.write(chunk, damage)
        writer.end_document()
        warn_of_damage(writer.damage, sources)
        yield CleanText(file, writer.spans), writer.damage


def warn_of_damage(damage: Damage, sources: Sequence[Source]) -> None:
    if count := damage.replaced_bytes:
        log.warning(f"{name_of(sources)}: replaced {count:,} undecodable byte{'s' * (count > 1)}.")
    if count := damage.skipped_lines:
        log.warning(f"{name_of(sources)}: skipped {count:,} unreadable line{'s' * (count > 1)}.")


def name_of(sources: Sequence[Source]) -> str:
    return sources[0].name + (f" and {len(sources) - 1:,} more" if len(sources) > 1 else "")


def _raw_chunks(
    sources: Sequence[Source], config: InputConfig, update: Update
) -> Iterator[RawChunk]:
    done = 0

    def counted(blocks: Iterator[bytes]) -> Iterator[bytes]:
        nonlocal done
        for block in blocks:
            done += len(block)
            update(done)
            yield block

    for source in sources:
        encoding, blocks = decode(source, counted(source.blocks()), config)
        line, pieces = 1, []
        for chunk in split_chunks(blocks, CHUNK_BYTES):
            if config.field is not None:  # a record is parsed whole
                pieces.append(chunk.data)
                if sum(map(len, pieces)) > MAX_RECORD_BYTES:
                    raise NceLmError(
                        f"{source.name}, line {line} is over the {MAX_RECORD_BYTES >> 20} MiB "
                        "limit for a JSON record. Put each record on a line of its own, or "
                        "extract the text first: plain lines can be of any length."
                    )
                if not chunk.closes_line:
                    continue
                chunk, pieces = Chunk(b"".join(pieces)), []
            yield RawChunk(chunk, source.name, encoding, line)
            line += chunk.data.count(b"\n")


def _clean_batch(config: InputConfig, batch: list[RawChunk]) -> list[tuple[bool, Chunk, Damage]]:
    return [(raw.line == 1 and raw.chunk.opens_line, *clean(raw, config)) for raw in batch]


class Joiner:
    """Joins cleaned chunks, and the pieces of long lines, into documents."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.spans: list[Span] = []
        self.damage = Damage()
        self._line_start = 0
        self._owes_space = False
        self._skipping = False

    def write(self, chunk: Chunk, damage: Damage) -> None:
        self.damage.replaced_bytes += damage.replaced_bytes
        if chunk.opens_line:
            self._line_start, self._owes_space, self._skipping = self.file.tell(), False, False
        if self._skipping:
            return
        self.damage.skipped_lines += damage.skipped_lines
        if chunk.opens_line and chunk.closes_line:
            self.file.write(chunk.data)
        elif damage.skipped_lines:
            self.file.truncate(self.file.seek(self._line_start))
            self._skipping = True
        else:
            self._write_piece(chunk)

    def end_document(self) -> None:
        start = self.spans[-1].end if self.spans else 0
        if start < self.file.tell():
            self.spans.append(Span(start, self.file.tell()))

    def _write_piece(self, chunk: Chunk) -> None:
        self._owes_space |= chunk.data.startswith(b" ")
        if words := chunk.data.strip(b" "):
            if self._owes_space and self.file.tell() > self._line_start:
                self.file.write(b" ")
            self.file.write(words)
            self._owes_space = chunk.data.endswith(b" ")
        if chunk.closes_line and self.file.tell() > self._line_start:
            self.file.write(b"\n")

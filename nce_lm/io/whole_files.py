"""Reads sources whole: a corpus into one temporary file of clean text, or a list into memory."""

import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nce_lm.base.errors import NceLmError
from nce_lm.base.progress import ProgressCallback, progress_task
from nce_lm.base.workers import batched_by_size, map_in_processes
from nce_lm.config.schema import Context, InputConfig, TextConfig
from nce_lm.io.chunks import Chunk, split_chunks
from nce_lm.io.cleaning import CHUNK_BYTES, ChunkWriter, clean_chunk
from nce_lm.io.documents import CleanText, Span
from nce_lm.io.files import Source, describe_sources, find_sources, total_size
from nce_lm.io.lookalikes import starts_like_json
from nce_lm.io.normalising import chunk_without_invisibles
from nce_lm.io.opening import open_source
from nce_lm.io.raw_chunks import MAX_RECORD_BYTES, ErrorCounts, RawChunk
from nce_lm.io.records import RecordReader

MAX_LIST_BYTES = 1 << 30  # A larger word list is probably the corpus, named by mistake.


class _InputChunk(NamedTuple):
    """A chunk on its way to a worker, which cleans and normalises it."""

    text: RawChunk | Chunk  # Text that was read through a `Batch` is a Chunk, and already clean.
    opens_document: bool


class _CleanedChunk(NamedTuple):
    """A worker's result for an `_InputChunk`."""

    chunk: Chunk
    opens_document: bool
    error_counts: ErrorCounts


@contextmanager
def read_clean_text(
    sources: Sequence[Source],
    config: InputConfig,
    text_config: TextConfig,
    workers: int = 1,
    folder: Path | None = None,
    context: Context = "line",
) -> Iterator[tuple[CleanText, ErrorCounts]]:
    """Yield the sources' clean text, in a temporary file in `folder`, and the errors passed over.

    Each source is one document. But if `context` is "stream" and the text is in a field, each
    record is one. `workers` processes do the cleaning.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        writer = ChunkWriter(file)
        document_starts = []
        with progress_task("Reading", total_size(sources)) as update_progress:
            chunks = _read_chunks(sources, config, context, update_progress, writer.error_counts)
            groups = batched_by_size(chunks, _chunk_bytes, CHUNK_BYTES // 2)
            for group in map_in_processes(
                partial(_clean_group, text_config.normalise), groups, workers
            ):
                for cleaned in group:
                    if cleaned.opens_document:
                        document_starts.append(file.tell())
                    writer.write(cleaned.chunk, cleaned.error_counts)
        writer.error_counts.warn(sources)
        boundaries = [*document_starts, file.tell()]
        spans = [Span(start, end) for start, end in pairwise(boundaries) if start < end]
        yield CleanText(file, spans), writer.error_counts


@contextmanager
def read_evaluation_text(
    sources: Sequence[Source],
    config: InputConfig,
    text_config: TextConfig,
    workers: int = 1,
    context: Context = "line",
) -> Iterator[CleanText]:
    """Yield the clean text that a model is to be evaluated on, which must not be empty."""
    with read_clean_text(sources, config, text_config, workers, context=context) as (text, _):
        if not text.size:
            raise NceLmError(
                f"{describe_sources(sources)} is empty: found 0 words, "
                "and evaluating needs at least 1."
            )
        yield text


def read_list(path: str, description: str) -> list[str]:
    """Return the lines of a file of UTF-8 that fits in memory, in NFC but otherwise uncleaned.

    `description` is what messages call the file, such as "a word list".
    """
    lines: list[str] = []
    for source in find_sources([path]):
        opened = open_source(source, InputConfig())
        if starts_like_json(opened.head):
            raise NceLmError(
                f"{source.name} seems to be JSON. Write {description} as lines of plain text."
            )
        data = bytearray()
        for block in opened.text_format.blocks_to_utf8(opened.blocks):
            data += block
            if len(data) > MAX_LIST_BYTES:
                raise NceLmError(
                    f"{path} is over the 1 GiB limit for {description}. Is it the corpus?"
                )
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            line_number = data.count(b"\n", 0, error.start) + 1
            raise NceLmError(
                f"{source.name}, line {line_number} is not UTF-8, which {description} must be. "
                "Convert it, for example with iconv -f cp1252 -t utf-8."
            ) from None
        lines += unicodedata.normalize("NFC", text.replace("\ufeff", "")).split("\n")
    return lines


def _read_chunks(
    sources: Sequence[Source],
    config: InputConfig,
    context: Context,
    update_progress: ProgressCallback,
    error_counts: ErrorCounts,
) -> Iterator[_InputChunk]:
    """Yield the chunks of all the sources, in order."""
    finished_bytes = 0
    for source in sources:
        # The settings describe files, and so do not apply to a program's sentences.
        reader = RecordReader(source, InputConfig() if source.sentences else config)
        if context == "stream" and reader.config.field is not None:
            chunks = _read_records_as_documents(reader, error_counts)
        elif reader.is_table:
            chunks = _read_table(reader, error_counts)
        else:
            chunks = _read_lines(reader)
        for chunk in chunks:
            update_progress(finished_bytes + reader.progress_bytes)
            yield chunk
        finished_bytes += reader.progress_bytes


def _read_lines(reader: RecordReader) -> Iterator[_InputChunk]:
    """Yield plain text or JSON Lines as one document, in chunks that have yet to be cleaned."""
    config = replace(reader.config, encoding=reader.text_format.encoding)
    source_name = reader.source.name
    line_number = 1
    record_pieces: list[bytes] = []
    for chunk in split_chunks(reader.text_format.blocks_to_utf8(reader.blocks), CHUNK_BYTES):
        if config.field is not None:  # A record is parsed whole, so its pieces are joined again.
            record_pieces.append(chunk.data)
            if sum(map(len, record_pieces)) > MAX_RECORD_BYTES:
                raise NceLmError(
                    f"{source_name}, line {line_number} is over the {MAX_RECORD_BYTES >> 20} MiB "
                    "limit for a JSON record. Put each record on a line of its own, or "
                    "extract the text first: plain lines can be of any length."
                )
            if not chunk.closes_line:
                continue
            chunk = Chunk(b"".join(record_pieces))
            record_pieces = []
        raw = RawChunk(chunk, source_name, line_number, config)
        yield _InputChunk(raw, opens_document=line_number == 1 and chunk.opens_line)
        line_number += chunk.data.count(b"\n")


def _read_table(reader: RecordReader, error_counts: ErrorCounts) -> Iterator[_InputChunk]:
    """Yield the text of a table as one document, with a clean chunk for each batch of rows."""
    for index, batch in enumerate(reader.batches()):
        text = b"".join(filter(None, batch.clean_texts(reader.config, error_counts)))
        yield _InputChunk(Chunk(text), opens_document=index == 0)


def _read_records_as_documents(
    reader: RecordReader, error_counts: ErrorCounts
) -> Iterator[_InputChunk]:
    """Yield the text of each record that has any as a clean chunk, and a document, of its own."""
    for batch in reader.batches():
        for text in filter(None, batch.clean_texts(reader.config, error_counts)):
            yield _InputChunk(Chunk(text), opens_document=True)


def _chunk_bytes(item: _InputChunk) -> int:
    chunk = item.text.chunk if isinstance(item.text, RawChunk) else item.text
    return len(chunk.data)


def _clean_group(normalise: bool, group: list[_InputChunk]) -> list[_CleanedChunk]:
    """Clean some chunks, and with `normalise` remove their invisible characters. Workers run it."""
    results = []
    for item in group:
        if isinstance(item.text, RawChunk):
            chunk, error_counts = clean_chunk(item.text)
        else:
            chunk = item.text
            error_counts = ErrorCounts()
        if normalise:
            chunk = chunk_without_invisibles(chunk)
        results.append(_CleanedChunk(chunk, item.opens_document, error_counts))
    return results

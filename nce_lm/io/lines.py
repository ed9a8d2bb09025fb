"""Reads sources whole, into one file of clean text."""

import tempfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from nce_lm.base.errors import NceLmError
from nce_lm.base.progress import Update, task
from nce_lm.base.workers import batched_by_size, parallel_map
from nce_lm.config.schema import Context, InputConfig, TextConfig
from nce_lm.io.clean import Chunk, CleanText, Span, split_chunks
from nce_lm.io.cleaning import CHUNK_BYTES, MAX_RECORD_BYTES, Damage, Joiner, RawChunk, clean
from nce_lm.io.files import Source, find_sources, name_of, open_text, total_size
from nce_lm.io.lookalikes import is_json
from nce_lm.io.normalising import visible_chunk
from nce_lm.io.records import Opened

MAX_LIST_BYTES = 1 << 30


@contextmanager
def read_text(
    sources: Sequence[Source],
    config: InputConfig,
    rules: TextConfig,
    workers: int = 1,
    folder: Path | None = None,
    context: Context = "line",
) -> Iterator[tuple[CleanText, Damage]]:
    """Yields the sources' text, in a temporary file under `folder`. Each source is a document or,
    for a stream, each record.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        writer, starts = Joiner(file), []
        with task("Reading", total_size(sources)) as update:
            chunks = _raw_chunks(sources, config, update, writer.damage, context)
            batches = batched_by_size(chunks, lambda raw: len(raw.chunk.data), CHUNK_BYTES // 2)
            for batch in parallel_map(partial(_clean_batch, rules.normalise), batches, workers):
                for opens_document, chunk, damage in batch:
                    if opens_document:
                        starts.append(file.tell())
                    writer.write(chunk, damage)
        writer.damage.warn(sources)
        spans = [Span(start, end) for start, end in pairwise([*starts, file.tell()]) if start < end]
        yield CleanText(file, spans), writer.damage


@contextmanager
def read_for_scoring(
    sources: Sequence[Source],
    config: InputConfig,
    rules: TextConfig,
    workers: int = 1,
    context: Context = "line",
) -> Iterator[CleanText]:
    with read_text(sources, config, rules, workers, None, context) as (text, _):
        if not text.size:
            raise NceLmError(
                f"{name_of(sources)} is empty: found 0 words, and evaluating needs at least 1."
            )
        yield text


def read_list(path: str, what: str) -> list[str]:
    """The lines of a file in UTF-8 that fits in memory."""
    lines: list[str] = []
    for source in find_sources([path]):
        data, (layout, blocks) = bytearray(), open_text(source, InputConfig())
        if is_json(layout.head):
            raise NceLmError(
                f"{source.name} seems to be JSON. Write {what} as lines of plain text."
            )
        for block in layout.blocks_to_utf8(blocks):
            data += block
            if len(data) > MAX_LIST_BYTES:
                raise NceLmError(f"{path} is over the 1 GiB limit for {what}. Is it the corpus?")
        try:
            lines += unicodedata.normalize("NFC", data.decode().replace("\ufeff", "")).split("\n")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise NceLmError(
                f"{source.name}, line {line} is not UTF-8, which {what} must be. "
                "Convert it, for example with iconv -f cp1252 -t utf-8."
            ) from None
    return lines


def _raw_chunks(
    sources: Sequence[Source], config: InputConfig, update: Update, damage: Damage, context: Context
) -> Iterator[RawChunk]:
    done = 0
    for source in sources:
        opened = Opened(source, InputConfig() if source.sentences else config)
        if context == "stream" and opened.config.field is not None:
            chunks = _of_records(opened, damage)
        else:
            chunks = _of_table(opened, damage) if opened.is_table else _of_lines(opened)
        for raw in chunks:
            update(done + opened.read)
            yield raw
        done += opened.read


def _of_lines(opened: Opened) -> Iterator[RawChunk]:
    config, name = replace(opened.config, encoding=opened.layout.encoding), opened.source.name
    line, pieces = 1, []
    for chunk in split_chunks(opened.layout.blocks_to_utf8(opened.blocks), CHUNK_BYTES):
        if config.field is not None:  # a record is parsed whole
            pieces.append(chunk.data)
            if sum(map(len, pieces)) > MAX_RECORD_BYTES:
                raise NceLmError(
                    f"{name}, line {line} is over the {MAX_RECORD_BYTES >> 20} MiB "
                    "limit for a JSON record. Put each record on a line of its own, or "
                    "extract the text first: plain lines can be of any length."
                )
            if not chunk.closes_line:
                continue
            chunk, pieces = Chunk(b"".join(pieces)), []
        yield RawChunk(chunk, name, line, config)
        line += chunk.data.count(b"\n")


def _of_table(opened: Opened, damage: Damage) -> Iterator[RawChunk]:
    for number, batch in enumerate(opened.batches(), 1):
        text = b"".join(filter(None, batch.texts(opened.config, damage)))
        yield RawChunk(Chunk(text), opened.source.name, number, opened.config, is_clean=True)


def _of_records(opened: Opened, damage: Damage) -> Iterator[RawChunk]:
    """Each is a first line, and so starts a document."""
    for batch in opened.batches():
        for text in filter(None, batch.texts(opened.config, damage)):
            yield RawChunk(Chunk(text), opened.source.name, 1, opened.config, is_clean=True)


def _clean_batch(normalises: bool, batch: list[RawChunk]) -> list[tuple[bool, Chunk, Damage]]:
    """Each with whether it opens a document."""
    return [
        (raw.line == 1 and chunk.opens_line, visible_chunk(chunk) if normalises else chunk, damage)
        for raw, (chunk, damage) in zip(batch, map(clean, batch), strict=True)
    ]

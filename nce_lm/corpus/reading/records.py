"""Reads sources line by line as they arrive, for the commands that answer every line."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.chunks import Chunk, split_chunks
from nce_lm.corpus.reading.cleaning import Damage, RawChunk, clean, clean_lines, is_clean
from nce_lm.corpus.reading.decoding import Layout, unpack
from nce_lm.corpus.reading.reader import CHUNK_BYTES, MAX_RECORD_BYTES, Joiner, warn_of_damage
from nce_lm.corpus.reading.sources import Source, total_length
from nce_lm.errors import NceLmError
from nce_lm.progress import SILENT, Progress

BATCH_BYTES = 1 << 18
MAX_LINE_BYTES = 256 << 20

# Gives the part of a line that is to be scored. Its ValueError completes "line 7 …".
Extract = Callable[[bytes], bytes]


class Record(NamedTuple):
    data: bytes  # the line in UTF-8, without its LF
    text: bytes | None  # clean text: no line, one, or a JSON field's several. None if skipped


@dataclass(frozen=True)
class Batch:
    source: Source
    layout: Layout
    first_line: int  # counted from 1
    lines: list[bytes]  # byte for byte, with their ends


def read_batches(
    sources: Sequence[Source], config: InputConfig, label: str, progress: Progress = SILENT
) -> Iterator[Batch]:
    """The whole lines that have arrived. Nothing waits for a batch to fill."""
    limit = MAX_LINE_BYTES if config.field is None else MAX_RECORD_BYTES
    read = lines_done = 0

    def counted(blocks: Iterator[bytes]) -> Iterator[bytes]:
        nonlocal read
        for block in blocks:
            read += len(block)
            yield block

    with progress.task(label, total_length(sources)) as update:
        for source in sources:
            number, done = 1, read
            layout, blocks = unpack(source, counted(source.blocks()), config)
            for lines, waiting in _split_lines(blocks, layout):
                if lines:
                    yield Batch(source, layout, number, lines)
                number, lines_done = number + len(lines), lines_done + len(lines)
                done += sum(map(len, lines))  # which runs ahead if the source is compressed
                update(min(done, read), f"{lines_done:,} lines")
                if waiting > limit:
                    raise NceLmError(
                        f"{source.name}, line {number} is over the {limit >> 20} MiB limit for a "
                        "line that gets an answer. Split it, or measure it with `nce-lm eval`."
                    )


def read_records(
    sources: Sequence[Source],
    config: InputConfig,
    progress: Progress = SILENT,
    extract: Extract | None = None,
) -> Iterator[tuple[Batch, list[Record]]]:
    """The lines before a bad one are all given before the error is raised."""
    damage = Damage()
    for batch in read_batches(sources, config, "Scoring", progress):
        if not extract and config.field is None and _is_clean_text(batch):
            yield batch, [Record(line[:-1], line) for line in batch.lines]
            continue
        records: list[Record] = []
        try:
            for number, line in enumerate(batch.lines, batch.first_line):
                data = batch.layout.to_utf8(line)
                raw = RawChunk(Chunk(data), batch.source.name, batch.layout.encoding, number)
                records.append(Record(data, _text_of(raw, config, extract, damage)))
        finally:
            if records:
                yield batch, records
    warn_of_damage(damage, sources)


def _is_clean_text(batch: Batch) -> bool:
    data = b"".join(batch.lines)
    is_plain = batch.layout.encoding == "utf-8" and len(data) <= CHUNK_BYTES
    return is_plain and data.endswith(b"\n") and is_clean(data)


def _text_of(
    raw: RawChunk, config: InputConfig, extract: Extract | None, total: Damage
) -> bytes | None:
    if extract:
        try:
            raw = raw._replace(chunk=Chunk(extract(raw.chunk.data)))
        except ValueError as error:
            if config.errors != "skip":
                raise NceLmError(
                    f"{raw.source}, line {raw.line} {error}. --errors skip skips such lines."
                ) from None
            total.skipped_lines += 1
            return None
    if config.field is None and len(raw.chunk.data) > CHUNK_BYTES:  # in pieces, to spare memory
        joiner = Joiner(file := io.BytesIO())
        for piece in split_chunks([raw.chunk.data, b"\n"], CHUNK_BYTES):
            joiner.write(*clean(raw._replace(chunk=piece), config))
        text, damage = file.getvalue(), joiner.damage
    else:
        (text, _, _), damage = clean_lines(raw, config)
    total.replaced_bytes += damage.replaced_bytes
    total.skipped_lines += damage.skipped_lines
    return None if damage.skipped_lines else text


def _split_lines(blocks: Iterator[bytes], layout: Layout) -> Iterator[tuple[list[bytes], int]]:
    """The lines that each stretch completes, and the length of the line that it leaves open."""
    width = len(layout.line_ends[0])
    unit = np.dtype(f"u{width}")
    line_ends = np.frombuffer(b"".join(layout.line_ends), unit)
    waiting = bytearray()
    for block in blocks:
        for start in range(0, len(block), BATCH_BYTES):
            searched = len(waiting) // width * width
            waiting += block[start : start + BATCH_BYTES]
            codes = np.frombuffer(waiting[searched : len(waiting) // width * width], unit)
            ends = (searched + width * (np.flatnonzero(np.isin(codes, line_ends)) + 1)).tolist()
            lines = [bytes(waiting[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
            del waiting[: ends[-1] if ends else 0]
            yield lines, len(waiting)
    if waiting:
        yield [bytes(waiting)], 0

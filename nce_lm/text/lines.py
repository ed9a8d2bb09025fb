"""Sources to clean lines: all at once into a file, or one record at a time as they arrive."""

import io
import json
import tempfile
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import InputConfig
from nce_lm.errors import NceLmError, log
from nce_lm.progress import SILENT, Progress, Update
from nce_lm.text.clean import END, START, Chunk, CleanText, Span, split_chunks
from nce_lm.text.sources import Layout, Source, find_sources, listed, name_of, open_text, total_size
from nce_lm.workers import batched_by_size, cached_property, parallel_map

CHUNK_BYTES = 1 << 20
BATCH_BYTES = 1 << 19
MAX_RECORD_BYTES = 64 << 20
MAX_LINE_BYTES = 256 << 20
MAX_LIST_BYTES = 1 << 30

# Gives the part of a line that is to be scored. Its ValueError completes "line 7 …".
Extract = Callable[[bytes], bytes]


class RawChunk(NamedTuple):
    """In UTF-8, but not yet cleaned."""

    chunk: Chunk
    source: str
    line: int  # the number of its first line
    config: InputConfig  # with the encoding that it was read in


@dataclass
class Damage:
    """What `--errors replace` and `--errors skip` have passed over."""

    replaced_bytes: int = 0
    skipped_lines: int = 0

    def warn(self, sources: Sequence[Source]) -> None:
        name = name_of(sources)
        if count := self.replaced_bytes:
            log.warning(f"{name}: replaced {count:,} undecodable byte{'s' * (count > 1)}.")
        if count := self.skipped_lines:
            log.warning(f"{name}: skipped {count:,} unreadable line{'s' * (count > 1)}.")


class Record(NamedTuple):
    data: bytes  # the line in UTF-8, without its LF
    text: bytes | None  # clean text: no line, one, or a JSON field's several. None if skipped


@dataclass(frozen=True)
class Lines:
    source: Source
    layout: Layout
    first_line: int  # counted from 1
    data: bytes  # byte for byte
    ends: NDArray[np.intp]  # of each line

    @cached_property
    def lines(self) -> list[bytes]:
        """With their ends."""
        return [self.data[a:b] for a, b in pairwise([0, *self.ends.tolist()])]


@contextmanager
def read_text(
    sources: Sequence[Source],
    config: InputConfig,
    workers: int = 1,
    progress: Progress = SILENT,
    folder: Path | None = None,
) -> Iterator[tuple[CleanText, Damage]]:
    """Yields the sources' text, a document for each, in a temporary file under `folder`."""
    with tempfile.TemporaryFile(dir=folder) as file:
        writer, starts = _Joiner(file), []
        with progress.task("Reading", total_size(sources)) as update:
            chunks = _raw_chunks(sources, config, update)
            batches = batched_by_size(chunks, lambda raw: len(raw.chunk.data), CHUNK_BYTES // 2)
            for batch in parallel_map(_clean_batch, batches, workers):
                for opens_document, chunk, damage in batch:
                    if opens_document:
                        starts.append(file.tell())
                    writer.write(chunk, damage)
        writer.damage.warn(sources)
        spans = [Span(start, end) for start, end in pairwise([*starts, file.tell()]) if start < end]
        yield CleanText(file, spans), writer.damage


@contextmanager
def read_for_scoring(
    sources: Sequence[Source], config: InputConfig, workers: int = 1, progress: Progress = SILENT
) -> Iterator[CleanText]:
    with read_text(sources, config, workers, progress) as (text, _):
        if not text.size:
            raise NceLmError(
                f"{name_of(sources)} is empty: found 0 words, and evaluating needs at least 1."
            )
        yield text


def read_records(
    sources: Sequence[Source],
    config: InputConfig,
    progress: Progress = SILENT,
    extract: Extract | None = None,
) -> Iterator[tuple[Lines, list[Record] | None]]:
    """A batch that is clean text as it stands needs no records. The lines before a bad one are all
    given before the error is raised.
    """
    damage = Damage()
    for batch in read_batches(sources, config, "Scoring", progress):
        as_read = replace(config, encoding=batch.layout.encoding)
        if not extract and config.field is None and _is_clean_batch(batch):
            yield batch, None
            continue
        records: list[Record] = []
        try:
            for number, line in enumerate(batch.lines, batch.first_line):
                data = batch.layout.to_utf8(line)
                raw = RawChunk(Chunk(data), batch.source.name, number, as_read)
                records.append(Record(data, _text_of(raw, extract, damage)))
        finally:
            if records:
                yield batch, records
    damage.warn(sources)


def read_batches(
    sources: Sequence[Source], config: InputConfig, label: str, progress: Progress = SILENT
) -> Iterator[Lines]:
    """The whole lines that have arrived. Nothing waits for a batch to fill."""
    limit = MAX_LINE_BYTES if config.field is None else MAX_RECORD_BYTES
    read, lines_done = _Tally(), 0
    with progress.task(label, total_size(sources)) as update:
        for source in sources:
            number, done = 1, read.total
            layout, blocks = open_text(source, config, read.add)
            for data, ends, waiting in _split_lines(blocks, layout):
                if data:
                    yield Lines(source, layout, number, data, ends)
                number, lines_done = number + len(ends), lines_done + len(ends)
                done += len(data)  # which runs ahead if the source is compressed
                update(min(done, read.total), f"{lines_done:,} lines")
                if waiting > limit:
                    raise NceLmError(
                        f"{source.name}, line {number} is over the {limit >> 20} MiB limit for a "
                        "line that gets an answer. Split it, or measure it with `nce-lm eval`."
                    )


def read_list(path: str, what: str) -> list[str]:
    """The lines of a file in UTF-8 that fits in memory."""
    lines: list[str] = []
    for source in find_sources([path]):
        data, (layout, blocks) = bytearray(), open_text(source, InputConfig())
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


def clean_string(text: str, name: str) -> bytes:
    """Text that comes from a program or the command line, and not from a file."""
    line = text.strip()
    if line.isascii() and line.isprintable() and "  " not in line and "s>" not in line:
        return (line and line + "\n").encode()  # the same, but sooner
    return encode_string(_clean_text(_split_string(text)), name)


def encode_string(text: str, name: str) -> bytes:
    try:
        return text.replace("\0", " ").encode()
    except UnicodeEncodeError:
        raise NceLmError(f"{name} is not valid Unicode. Is it in another encoding?") from None


def clean(raw: RawChunk) -> tuple[Chunk, Damage]:
    data, opens, closes = raw.chunk
    if raw.config.field is None and opens and closes and _is_clean(data):
        return raw.chunk, Damage()
    return _clean_lines(raw)


def clean_line(line: str, opens: bool = True, closes: bool = True) -> str:
    """One line, without its LF. A piece of a line keeps a space where it meets the next piece."""
    if not line.isascii():
        line = unicodedata.normalize("NFC", line.replace("\ufeff", ""))
    # White space other than the space itself is unprintable, so most lines need no splitting.
    words = line.strip() if line.isprintable() and "  " not in line else " ".join(line.split())
    if opens:
        words = words.removeprefix(START).lstrip()
    elif line[:1].isspace():
        words = f" {words}"
    if closes:
        return words.removesuffix(END).rstrip()
    return f"{words.rstrip()} " if line[-1:].isspace() else words


def _raw_chunks(
    sources: Sequence[Source], config: InputConfig, update: Update
) -> Iterator[RawChunk]:
    read = _Tally()
    for source in sources:
        layout, blocks = open_text(source, config, read.add)
        as_read = InputConfig() if source.sentences else replace(config, encoding=layout.encoding)
        line, pieces = 1, []
        for chunk in split_chunks(layout.blocks_to_utf8(blocks), CHUNK_BYTES):
            update(read.total)
            if as_read.field is not None:  # a record is parsed whole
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
            yield RawChunk(chunk, source.name, line, as_read)
            line += chunk.data.count(b"\n")


def _clean_batch(batch: list[RawChunk]) -> list[tuple[bool, Chunk, Damage]]:
    return [(raw.line == 1 and raw.chunk.opens_line, *clean(raw)) for raw in batch]


def _split_lines(
    blocks: Iterator[bytes], layout: Layout
) -> Iterator[tuple[bytes, NDArray[np.intp], int]]:
    """The lines that each stretch completes, their ends, and the length of the one left open."""
    width = len(layout.line_ends[0])
    unit = np.dtype(f"u{width}")
    line_ends = np.frombuffer(b"".join(layout.line_ends), unit)
    waiting = bytearray()
    for block in blocks:
        for start in range(0, len(block), BATCH_BYTES):
            searched = len(waiting) // width * width
            waiting += block[start : start + BATCH_BYTES]
            codes = np.frombuffer(waiting[searched : len(waiting) // width * width], unit)
            is_end = (codes == line_ends[0]) | (codes == line_ends[-1])
            ends = searched + width * (np.flatnonzero(is_end) + 1)
            data = bytes(waiting[: ends[-1] if len(ends) else 0])
            del waiting[: len(data)]
            yield data, ends, len(waiting)
    if waiting:
        yield bytes(waiting), np.array([len(waiting)]), 0


def _is_clean_batch(batch: Lines) -> bool:
    data = batch.data
    is_plain = batch.layout.encoding == "utf-8" and len(data) <= CHUNK_BYTES
    return is_plain and data.endswith(b"\n") and _is_clean(data)


def _text_of(raw: RawChunk, extract: Extract | None, total: Damage) -> bytes | None:
    if extract:
        try:
            raw = raw._replace(chunk=Chunk(extract(raw.chunk.data)))
        except ValueError as error:
            if raw.config.errors != "skip":
                raise NceLmError(
                    f"{raw.source}, line {raw.line} {error}. --errors skip skips such lines."
                ) from None
            total.skipped_lines += 1
            return None
    if raw.config.field is None and len(raw.chunk.data) > CHUNK_BYTES:  # in pieces, to spare memory
        joiner = _Joiner(file := io.BytesIO())
        for piece in split_chunks([raw.chunk.data, b"\n"], CHUNK_BYTES):
            joiner.write(*clean(raw._replace(chunk=piece)))
        text, damage = file.getvalue(), joiner.damage
    else:
        (text, _, _), damage = _clean_lines(raw)
    total.replaced_bytes += damage.replaced_bytes
    total.skipped_lines += damage.skipped_lines
    return None if damage.skipped_lines else text


def _clean_lines(raw: RawChunk) -> tuple[Chunk, Damage]:
    """`clean` without its quick test, which does not pay for a single line."""
    damage = Damage()
    _, opens, closes = raw.chunk
    lines = _decoded_lines(raw, damage)
    if raw.config.field is not None:
        lines = list(_field_lines(lines, raw, damage))
    text = _clean_text(lines) if opens and closes else clean_line(lines[0], opens, closes)
    return raw.chunk._replace(data=text.encode()), damage


def _is_clean(data: bytes) -> bool:
    """A quick test that saves going line by line. It may say no to lines that are clean."""
    codes = np.frombuffer(data, np.uint8)
    blank = codes <= ord(" ")
    if blank[0] or (blank[1:] & blank[:-1]).any() or ((codes < ord(" ")) & (codes != 10)).any():
        return False
    if (codes[np.flatnonzero(codes[1:] == ord(">"))] == ord("s")).any():  # <s> or </s>
        return False
    if data.isascii():
        return True
    text = data.decode(errors="surrogateescape").replace("\n", " ")
    return text.isprintable() and unicodedata.is_normalized("NFC", text)


def _clean_text(lines: list[str]) -> str:
    return "".join([f"{line}\n" for line in map(clean_line, lines) if line])


def _split_string(text: str) -> list[str]:
    return text.replace("\0", " ").split("\n")


def _decoded_lines(raw: RawChunk, damage: Damage) -> list[str]:
    """The chunk's lines. One that is skipped is blank."""
    data = raw.chunk.data.replace(b"\0", b"\xff")  # valid UTF-8, but never text
    try:
        return data.decode().split("\n")
    except UnicodeDecodeError as error:
        if raw.config.errors == "strict":
            raise _undecodable(raw, error.start) from None
    if raw.config.errors == "replace":
        damage.replaced_bytes += len(data) - len(data.decode(errors="ignore").encode())
        return data.decode(errors="replace").split("\n")
    lines = []
    for line in data.split(b"\n"):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError:
            lines.append("")
            damage.skipped_lines += 1
    return lines


def _undecodable(raw: RawChunk, offset: int) -> NceLmError:
    data = raw.chunk.data
    line = raw.line + data.count(b"\n", 0, offset)
    if data[offset] == 0:
        cause = "a NUL byte, as in binary data or UTF-16"
    elif raw.config.encoding == "utf-8":
        cause = f"the byte 0x{data[offset]:02X}, which is not UTF-8"
    else:
        cause = f"bytes that are not {raw.config.encoding}"
    return NceLmError(
        f"{raw.source}, line {line} has {cause}. Name the file's encoding with --encoding NAME "
        "(such as cp1252), or read on with --errors replace or --errors skip."
    )


def _field_lines(records: list[str], raw: RawChunk, damage: Damage) -> Iterator[str]:
    for number, record in enumerate(records, raw.line):
        if record := record.lstrip("\ufeff").strip():
            try:
                yield from _split_string(_field_of(record, raw.config, damage))
            except ValueError as error:
                if raw.config.errors != "skip":
                    raise NceLmError(
                        f"{raw.source}, line {number} {error}. "
                        "--field applies to every file given; --errors skip skips bad records."
                    ) from None
                damage.skipped_lines += 1


def _field_of(record: str, config: InputConfig, damage: Damage) -> str:
    try:
        fields = json.loads(record, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({getattr(error, 'msg', 'too large')})") from None
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    if not isinstance(text := fields.get(config.field), str):
        problem = "has no text in the field" if config.field in fields else "has no field"
        raise ValueError(f"{problem} {config.field!r}. Its fields are: {listed(fields)}")
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
        if config.errors != "replace":
            raise ValueError("has half a character, which --errors replace can mend") from None
        data = text.encode("utf-16-le", "surrogatepass")
        damage.replaced_bytes += len(data) - len(text.encode("utf-16-le", "ignore"))
        return data.decode("utf-16-le", "replace")
    return text


@dataclass
class _Tally:
    total: int = 0

    def add(self, count: int) -> None:
        self.total += count


class _Joiner:
    """Joins cleaned chunks, and the pieces of long lines."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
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

    def _write_piece(self, chunk: Chunk) -> None:
        self._owes_space |= chunk.data.startswith(b" ")
        if words := chunk.data.strip(b" "):
            if self._owes_space and self.file.tell() > self._line_start:
                self.file.write(b" ")
            self.file.write(words)
            self._owes_space = chunk.data.endswith(b" ")
        if chunk.closes_line and self.file.tell() > self._line_start:
            self.file.write(b"\n")

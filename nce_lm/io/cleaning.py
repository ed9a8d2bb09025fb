"""Turns lines and JSON records, as they were written, into clean text."""

import codecs
import io
import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import BinaryIO, NamedTuple

import regex

from nce_lm import core
from nce_lm.base.errors import NceLmError, log
from nce_lm.config.schema import InputConfig
from nce_lm.io.clean import END, START, Chunk, split_chunks
from nce_lm.io.fields import lacking, value_in, values_in
from nce_lm.io.files import Source, name_of

CHUNK_BYTES = 1 << 20
MAX_RECORD_BYTES = 64 << 20


class RawChunk(NamedTuple):
    """In UTF-8, on its way to be cleaned."""

    chunk: Chunk
    source: str
    line: int  # the number of its first line
    config: InputConfig  # with the encoding that it was read in
    is_clean: bool = False  # a table's text is, by now
    tidies: bool = True  # or else a record is only decoded, for a model that was trained so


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


def clean_string(text: str, name: str) -> bytes:
    """Text that comes from a program or the command line, and not from a file."""
    line = text.strip()
    if line.isascii() and line.isprintable() and "  " not in line and "s>" not in line:
        return (line and line + "\n").encode()  # the same, but sooner
    return encode_string(clean_lines(_split_string(text)), name)


def encode_string(text: str, name: str) -> bytes:
    try:
        return text.replace("\0", " ").encode()
    except UnicodeEncodeError:
        raise NceLmError(f"{name} is not valid Unicode. Is it in another encoding?") from None


def clean(raw: RawChunk) -> tuple[Chunk, Damage]:
    data, opens, closes = raw.chunk
    if raw.is_clean:
        return raw.chunk, Damage()
    if opens and closes:
        records = [data[:-1]] if raw.config.field is None else data.split(b"\n")[:-1]
        if texts := clean_quickly(records, raw.config.field):
            return Chunk(b"".join(texts)), Damage()
    return _clean_slowly(raw)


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


def clean_lines(lines: list[str]) -> str:
    return "".join([f"{line}\n" for line in map(clean_line, lines) if line])


def clean_record(raw: RawChunk, total: Damage) -> bytes | None:
    """No line, one, or a field's several. None if it is skipped."""
    if raw.tidies and raw.config.field is None and len(raw.chunk.data) > CHUNK_BYTES:
        # In pieces, to spare memory.
        joiner = Joiner(file := io.BytesIO())
        for piece in split_chunks([raw.chunk.data, b"\n"], CHUNK_BYTES):
            joiner.write(*clean(raw._replace(chunk=piece)))
        text, damage = file.getvalue(), joiner.damage
    else:
        (text, _, _), damage = _clean_slowly(raw)
    total.replaced_bytes += damage.replaced_bytes
    total.skipped_lines += min(damage.skipped_lines, 1)
    return None if damage.skipped_lines else text


def clean_quickly(
    records: list[bytes], field: str | None, tidies: bool = True
) -> list[bytes] | None:
    """`clean_record` for many at once. None if any is large or has anything wrong with it."""
    with suppress(UnicodeError, TypeError):
        if field is not None:
            b"".join(records).decode()  # the parser does not check the fields that it passes over
            records = [*map(str.encode, values_in(records, field) or ())]
        if not records or max(map(len, records)) > 2 * CHUNK_BYTES:
            return None
        texts = [record + b"\n" for record in records]
        if not len(doubtful := core.doubtful_lines(data := b"".join(texts), _CHARACTERS)):
            return texts
        if b"\0" not in data:
            if not tidies and data.decode():
                return [text.removeprefix(codecs.BOM_UTF8) for text in texts]
            lines = io.BytesIO(data).readlines()
            for index in doubtful.tolist():
                line = clean_line(lines[index][:-1].decode())
                lines[index] = (line and f"{line}\n").encode()
            edges = accumulate((text.count(b"\n") for text in texts), initial=0)
            return [b"".join(lines[a:b]) for a, b in pairwise(edges)]
    return None


def parsed(record: str) -> object:
    """Integers become floats, which may be of any length."""
    return json.loads(record, strict=False, parse_int=float)


def is_clean(data: bytes) -> bool:
    """A quick test that saves going line by line. It may say no to lines that are clean."""
    return not len(core.doubtful_lines(data, _CHARACTERS))


def _kinds_of(first: int, end: int) -> bytes:
    """For `core.doubtful_lines`."""
    may_compose = regex.compile(r"[\p{NFC_QC=M}\p{NFC_QC=N}]").match
    return bytes(
        2 if may_compose(x) or not x.isprintable() else unicodedata.combining(x) > 0
        for x in map(chr, range(first, end))
    )


_CHARACTERS = core.Characters(_kinds_of)


def _clean_slowly(raw: RawChunk) -> tuple[Chunk, Damage]:
    """`clean` without its quick test, which does not pay for a single line."""
    damage = Damage()
    _, opens, closes = raw.chunk
    lines = _decoded_lines(raw, damage)
    if raw.config.field is not None:
        lines = list(_field_lines(lines, raw, damage))
    if not raw.tidies:
        text = "\n".join(lines).removeprefix("\ufeff")
    else:
        text = clean_lines(lines) if opens and closes else clean_line(lines[0], opens, closes)
    return raw.chunk._replace(data=text.encode()), damage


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
        fields = parsed(record)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({getattr(error, 'msg', 'too large')})") from None
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    assert config.field is not None
    if not isinstance(text := value_in(fields, config.field), str):
        raise ValueError(lacking(fields, config.field))
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
        if config.errors != "replace":
            raise ValueError("has half a character, which --errors replace can mend") from None
        data = text.encode("utf-16-le", "surrogatepass")
        damage.replaced_bytes += len(data) - len(text.encode("utf-16-le", "ignore"))
        return data.decode("utf-16-le", "replace")
    return text


class Joiner:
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

"""Brings a chunk to the one form that everything else reads.

Clean text is UTF-8 in NFC, with single spaces between words and LF after every line. It has no
blank lines, no byte-order marks, and no `<s>` or `</s>` at the ends of lines.
"""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.chunks import Chunk
from nce_lm.corpus.marks import END, START
from nce_lm.corpus.reading.sniffing import listed
from nce_lm.errors import NceLmError


class RawChunk(NamedTuple):
    chunk: Chunk
    source: str
    encoding: str
    line: int  # the number of its first line


@dataclass
class Damage:
    """What `--errors replace` and `--errors skip` have passed over."""

    replaced_bytes: int = 0
    skipped_lines: int = 0


def clean(raw: RawChunk, config: InputConfig) -> tuple[Chunk, Damage]:
    data, opens, closes = raw.chunk
    if config.field is None and opens and closes and is_clean(data):
        return raw.chunk, Damage()
    return clean_lines(raw, config)


def clean_lines(raw: RawChunk, config: InputConfig) -> tuple[Chunk, Damage]:
    """`clean` without its quick test, which does not pay for a single line."""
    damage = Damage()
    _, opens, closes = raw.chunk
    lines = _decoded_lines(raw, config, damage)
    if config.field is not None:
        lines = list(_field_lines(lines, raw, config, damage))
    text = _clean_text(lines) if opens and closes else clean_line(lines[0], opens, closes)
    return raw.chunk._replace(data=text.encode()), damage


def clean_string(text: str, name: str) -> bytes:
    """Text that comes from a program or the command line, and not from a file."""
    try:
        return _clean_text(_split_string(text)).encode()
    except UnicodeEncodeError:
        raise NceLmError(f"{name} is not valid Unicode. Is it in another encoding?") from None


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


def is_clean(data: bytes) -> bool:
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


def _decoded_lines(raw: RawChunk, config: InputConfig, damage: Damage) -> list[str]:
    """The chunk's lines. One that is skipped is blank."""
    data = raw.chunk.data.replace(b"\0", b"\xff")  # valid UTF-8, but never text
    try:
        return data.decode().split("\n")
    except UnicodeDecodeError as error:
        if config.errors == "strict":
            raise _undecodable(raw, error.start) from None
    if config.errors == "replace":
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
    elif raw.encoding == "utf-8":
        cause = f"the byte 0x{data[offset]:02X}, which is not UTF-8"
    else:
        cause = f"bytes that are not {raw.encoding}"
    return NceLmError(
        f"{raw.source}, line {line} has {cause}. Name the file's encoding with --encoding NAME "
        "(such as cp1252), or read on with --errors replace or --errors skip."
    )


def _field_lines(
    records: list[str], raw: RawChunk, config: InputConfig, damage: Damage
) -> Iterator[str]:
    for number, record in enumerate(records, raw.line):
        if record := record.lstrip("\ufeff").strip():
            try:
                yield from _split_string(_field_of(record, config, damage))
            except ValueError as error:
                if config.errors != "skip":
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

"""Decodes raw input into lines of text, ready for cleaning. It applies `--field` and `--errors`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import option
from nce_lm.config.schema import InputConfig
from nce_lm.io.chunks import Chunk
from nce_lm.io.fields import describe_missing_text, get_field_text, parse_lenient_json
from nce_lm.io.files import Source, describe_sources

# The longest JSON record or row of a table. It is parsed whole, so it must fit in memory.
MAX_RECORD_BYTES = 64 << 20


class RawChunk(NamedTuple):
    """Input that has been converted to UTF-8, but not yet checked or cleaned, and its origin."""

    chunk: Chunk
    source_name: str
    line_number: int  # The number of its first line in the source, counted from 1.
    config: InputConfig  # Its `encoding` is the one that the source was really read in.


@dataclass
class ErrorCounts:
    """How much bad input `--errors replace` and `--errors skip` have passed over."""

    replaced_bytes: int = 0
    skipped_lines: int = 0

    def add(self, other: "ErrorCounts") -> None:
        self.replaced_bytes += other.replaced_bytes
        self.skipped_lines += other.skipped_lines

    def warn(self, sources: Sequence[Source]) -> None:
        """Log a warning for each count that is not zero."""
        name = describe_sources(sources)
        if self.replaced_bytes:
            noun = "byte" if self.replaced_bytes == 1 else "bytes"
            log.warning(f"{name}: replaced {self.replaced_bytes:,} undecodable {noun}.")
        if self.skipped_lines:
            noun = "line" if self.skipped_lines == 1 else "lines"
            log.warning(f"{name}: skipped {self.skipped_lines:,} unreadable {noun}.")


def decode_lines(raw: RawChunk, error_counts: ErrorCounts) -> list[str]:
    """Return the lines of a chunk, without their ends. A line that is skipped becomes blank.

    Invalid UTF-8 raises NceLmError or is added to `error_counts`, as `--errors` says.
    """
    data = raw.chunk.data.replace(b"\0", b"\xff")  # NUL is valid UTF-8, but it is never text.
    try:
        return data.decode().split("\n")
    except UnicodeDecodeError as error:
        if raw.config.errors == "strict":
            raise _undecodable_error(raw, error.start) from None
    if raw.config.errors == "replace":
        valid_bytes = len(data.decode(errors="ignore").encode())
        error_counts.replaced_bytes += len(data) - valid_bytes
        return data.decode(errors="replace").split("\n")
    lines = []
    for line in data.split(b"\n"):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError:
            lines.append("")
            error_counts.skipped_lines += 1
    return lines


def extract_field_lines(
    records: list[str], raw: RawChunk, error_counts: ErrorCounts
) -> Iterator[str]:
    """Yield the lines of text in the field of each JSON record, given a chunk's decoded lines."""
    for line_number, record in enumerate(records, raw.line_number):
        record = record.lstrip("\ufeff").strip()
        if not record:
            continue
        try:
            yield from split_string(_extract_field(record, raw.config, error_counts))
        except ValueError as error:
            if raw.config.errors != "skip":
                raise NceLmError(
                    f"{raw.source_name}, line {line_number} {error}. {option('--field')} applies "
                    f"to every file given; {option('--errors', 'skip')} skips bad records."
                ) from None
            error_counts.skipped_lines += 1


def split_string(text: str) -> list[str]:
    """Return a string's lines. NUL is no sign of binary data here, so it just becomes a space."""
    return text.replace("\0", " ").split("\n")


def _undecodable_error(raw: RawChunk, offset: int) -> NceLmError:
    """Return the error for the bad byte at that offset in the chunk."""
    data = raw.chunk.data
    line_number = raw.line_number + data.count(b"\n", 0, offset)
    if data[offset] == 0:
        cause = "a NUL byte, as in binary data or UTF-16"
    elif raw.config.encoding == "utf-8":
        cause = f"the byte 0x{data[offset]:02X}, which is not UTF-8"
    else:
        cause = f"bytes that are not {raw.config.encoding}"
    return NceLmError(
        f"{raw.source_name}, line {line_number} has {cause}. Name the file's encoding with "
        f"{option('--encoding', 'NAME')} (such as cp1252), or read on with "
        f"{option('--errors', 'replace')} or {option('--errors', 'skip')}."
    )


def _extract_field(record: str, config: InputConfig, error_counts: ErrorCounts) -> str:
    """Return the text in a JSON record's field, or raise a ValueError that completes "line 7 …"."""
    try:
        fields = parse_lenient_json(record)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON ({getattr(error, 'msg', 'too large')})") from None
    if not isinstance(fields, dict):
        raise ValueError("is not a JSON object")
    assert config.field is not None
    text = get_field_text(fields, config.field)
    if text is None:
        raise ValueError(describe_missing_text(fields, config.field))
    try:
        text.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair, such as "\ud83d".
        if config.errors != "replace":
            raise ValueError(
                f"has half a character (a lone surrogate), which {option('--errors', 'replace')} "
                "can mend"
            ) from None
        utf16 = text.encode("utf-16-le", "surrogatepass")
        error_counts.replaced_bytes += len(utf16) - len(text.encode("utf-16-le", "ignore"))
        return utf16.decode("utf-16-le", "replace")
    return text

"""Turns a source, however it is packed and encoded, into UTF-8 with LF line ends.

Bytes that cannot be decoded come out as invalid UTF-8, so that `--errors` is applied in one
place, where line numbers are known.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.reading import sniffing
from nce_lm.corpus.reading.compression import compression_of, decompress
from nce_lm.corpus.reading.sources import Source
from nce_lm.errors import NceLmError

_HEAD_BYTES = 1 << 20
_MAX_PACKINGS = 3
_KEEP_INVALID = "nce-lm-invalid"
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True)
class Layout:
    """How a source spells its text."""

    encoding: str
    mark: bytes  # its byte-order mark, if it cannot be read without one
    ends_with_cr: bool

    @cached_property
    def line_ends(self) -> tuple[bytes, ...]:
        return tuple(end.encode(self.encoding) for end in ("\r\n" if self.ends_with_cr else "\n"))

    def to_utf8(self, line: bytes) -> bytes:
        """One line, without its end."""
        if line.endswith(self.line_ends):
            line = line[: -len(self.line_ends[0])]
        if self.encoding == "utf-8":
            return line
        return line.decode(self.encoding, _KEEP_INVALID).encode(errors="surrogateescape")

    def from_utf8(self, data: bytes) -> bytes:
        """Back in a legacy encoding, so that it matches the user's other files."""
        if self.encoding.startswith("utf-"):
            return data
        return data.decode(errors="replace").encode(self.encoding, "replace")


def decode(
    source: Source, blocks: Iterator[bytes], config: InputConfig
) -> tuple[str, Iterator[bytes]]:
    """The encoding that the source is read in, and its blocks as UTF-8."""
    layout, blocks = unpack(source, blocks, config)
    if layout.encoding != "utf-8":
        blocks = _transcode(blocks, layout.encoding)
    if layout.ends_with_cr:
        blocks = (block.replace(b"\r", b"\n") for block in blocks)
    return layout.encoding, blocks


def unpack(
    source: Source, blocks: Iterator[bytes], config: InputConfig
) -> tuple[Layout, Iterator[bytes]]:
    """The blocks with any compression undone. Refuses what is not text."""
    head, blocks = decompressed(source, blocks)
    sniffing.refuse_known_binary(head, source.name)
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    encoding = _MARKS.get(mark, config.encoding).removesuffix("-sig")
    if not encoding.startswith(("utf-16", "utf-32")):
        sniffing.refuse_non_text(head, source.name)
    elif head and not encoding.endswith(("-le", "-be")):
        raise NceLmError(
            f"{source.name} has no byte-order mark. Use --encoding {encoding}-le or {encoding}-be."
        )
    if not head:
        return Layout("utf-8", b"", False), blocks
    head = next(_transcode(iter([head]), encoding))
    ends_with_cr = source.size is not None and b"\r" in head and b"\n" not in head
    sniffing.refuse_json(head, source.name, config.field)
    return Layout(encoding, b"" if encoding == "utf-8" else mark, ends_with_cr), blocks


def decompressed(source: Source, blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The start of the data, and all of its blocks."""
    head, blocks = _peek(blocks, source)
    for _ in range(_MAX_PACKINGS):
        if kind := compression_of(head):
            head, blocks = _peek(decompress(blocks, kind, source.name), source)
    return head, blocks


def _peek(blocks: Iterator[bytes], source: Source) -> tuple[bytes, Iterator[bytes]]:
    """The first megabyte, and all the blocks again. A pipe is waited on for one line only."""
    head = bytearray()
    for block in blocks:
        head += block
        if len(head) >= _HEAD_BYTES or (source.size is None and b"\n" in block):
            break
    return bytes(head[:_HEAD_BYTES]), chain([bytes(head)], blocks)


def _transcode(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)(_KEEP_INVALID)
    for block in blocks:
        yield decoder.decode(block).encode(errors="surrogateescape")
    yield decoder.decode(b"", final=True).encode(errors="surrogateescape")


def _keep_invalid(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff" * (error.end - error.start), error.end


codecs.register_error(_KEEP_INVALID, _keep_invalid)

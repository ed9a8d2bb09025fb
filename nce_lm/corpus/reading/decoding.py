"""Turns a source, however it is packed and encoded, into UTF-8 with LF line ends.

Bytes that cannot be decoded come out as invalid UTF-8, so that `--errors` is applied in one
place, where line numbers are known.
"""

import codecs
from collections.abc import Iterator
from itertools import chain

from nce_lm.config.schema import InputConfig
from nce_lm.corpus.reading import sniffing
from nce_lm.corpus.reading.compression import compression_of, decompress
from nce_lm.corpus.reading.sources import Source
from nce_lm.errors import NceLmError

_HEAD_BYTES = 1 << 20
_MAX_PACKINGS = 3
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode(
    source: Source, blocks: Iterator[bytes], config: InputConfig
) -> tuple[str, Iterator[bytes]]:
    """The encoding that the source is read in, and its blocks as UTF-8."""
    head, blocks = _peek(blocks, source)
    for _ in range(_MAX_PACKINGS):
        if kind := compression_of(head):
            head, blocks = _peek(decompress(blocks, kind, source.name), source)
    sniffing.refuse_known_binary(head, source.name)
    marked = next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    encoding = marked or config.encoding
    if not encoding.startswith(("utf-16", "utf-32")):
        sniffing.refuse_non_text(head, source.name)
    elif head and not marked and not encoding.endswith(("-le", "-be")):
        raise NceLmError(
            f"{source.name} has no byte-order mark. Use --encoding {encoding}-le or {encoding}-be."
        )
    if encoding != "utf-8":
        head, blocks = _peek(_transcode(blocks, encoding), source)
    if source.size is not None and b"\r" in head and b"\n" not in head:
        blocks = (block.replace(b"\r", b"\n") for block in blocks)
    sniffing.refuse_json(head, source.name, config.field)
    return encoding, blocks


def _peek(blocks: Iterator[bytes], source: Source) -> tuple[bytes, Iterator[bytes]]:
    """The first megabyte, and all the blocks again. A pipe is waited on for one line only."""
    head = bytearray()
    for block in blocks:
        head += block
        if len(head) >= _HEAD_BYTES or (source.size is None and b"\n" in block):
            break
    return bytes(head[:_HEAD_BYTES]), chain([bytes(head)], blocks)


def _transcode(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("nce-lm-invalid")
    for block in blocks:
        yield decoder.decode(block).encode(errors="surrogateescape")
    yield decoder.decode(b"", final=True).encode(errors="surrogateescape")


def _keep_invalid(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff" * (error.end - error.start), error.end


codecs.register_error("nce-lm-invalid", _keep_invalid)

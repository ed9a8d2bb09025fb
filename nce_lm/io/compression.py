"""Recognises gzip, bzip2, xz and zstd by their first bytes, and decompresses them as a stream.

The loop over streams is written by hand on purpose. A compressed file may be several streams
joined together, as `cat` and parallel compressors make it. `bz2.open`, `lzma.open` and xopen take a
damaged second stream for trailing rubbish and drop it in silence, so a part of the corpus would be
lost with no message.
"""

import bz2
import lzma
import re
import zlib
from collections.abc import Iterator
from typing import Any

from nce_lm.base.compression import import_zstd
from nce_lm.base.errors import NceLmError

COMPRESSION_SUFFIXES = {"gzip": ".gz", "bzip2": ".bz2", "xz": ".xz", "zstd": ".zst"}
SIGNATURE_BYTES = 16  # This much of a file is enough for `detect_compression`.

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    # "BZh" could be text, so the marker of a first block or of an empty stream must follow.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    # The second alternative is the skippable frame with which pzstd starts a file.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}
_PADDING = b"\0\x1a \t\r\n"  # Tapes, editors and `echo` leave these after a compressed stream.
_ZSTD_MAX_WINDOW_LOG = 31  # Large dumps are often made with `zstd --long=31`.
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS  # Adding 16 tells zlib to expect gzip's header.


def detect_compression(head: bytes | bytearray) -> str | None:
    """Return the name of the compression that data starts with, or None if it is not compressed."""
    for compression, signature in _SIGNATURES.items():
        if re.match(signature, head):
            return compression
    return None


def decompress(
    blocks: Iterator[bytes], compression: str, source_name: str, max_block_bytes: int
) -> Iterator[bytes]:
    """Yield the contents of one compressed stream or of several joined ones, in bounded blocks.

    Raise NceLmError if any of the streams is damaged or truncated.
    """
    advice = "Download or compress it again."
    decompressor = None  # It is None between streams.
    for data in blocks:
        # A decompressor that does not need input has output left over from an earlier call.
        while data or (decompressor and not decompressor.needs_input):
            if decompressor is None:
                data = data.lstrip(_PADDING)
                if not data:
                    break
                decompressor = _new_decompressor(compression)
            try:
                output = decompressor.decompress(data, max_block_bytes)
            except Exception as error:  # Each library raises a class of its own.
                raise NceLmError(
                    f"{source_name} is incomplete or damaged {compression} data ({error}). {advice}"
                ) from None
            if output:
                yield output
            if decompressor.eof:
                data = decompressor.unused_data  # The next stream starts here.
                decompressor = None
            else:
                data = b""
    if decompressor:
        raise NceLmError(
            f"{source_name} is incomplete: its {compression} data is truncated. {advice}"
        )


def _new_decompressor(compression: str) -> Any:
    """Return a decompressor for one stream, with the interface of `bz2.BZ2Decompressor`."""
    if compression == "gzip":
        return _GzipDecompressor()
    if compression == "bzip2":
        return bz2.BZ2Decompressor()
    if compression == "xz":
        return lzma.LZMADecompressor()
    options = {import_zstd().DecompressionParameter.window_log_max: _ZSTD_MAX_WINDOW_LOG}
    return import_zstd().ZstdDecompressor(options=options)


class _GzipDecompressor:
    """zlib's decompressor, with the interface of the others, which keep their own unread input."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(wbits=_GZIP_WINDOW_BITS)
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.needs_input = len(output) < max_length
        self.eof = self._zlib.eof
        self.unused_data = self._zlib.unused_data
        return output

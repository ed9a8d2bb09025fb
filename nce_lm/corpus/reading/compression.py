"""Recognises compressed data by its first bytes, and unpacks all of it or fails.

The standard library's file classes are not used: they stop in silence at a damaged second stream.
"""

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from nce_lm.corpus.reading import sources
from nce_lm.errors import NceLmError

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # the second is pzstd's opening frame
}


def compression_of(head: bytes) -> str | None:
    return next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, head)), None)


def decompress(blocks: Iterator[bytes], kind: str, name: str) -> Iterator[bytes]:
    """Unpacks one stream or several joined ones, a bounded block at a time."""
    advice = "Download or compress it again."
    stream = None
    for data in blocks:
        while data or (stream and not stream.needs_input):
            if stream is None:
                if not (data := data.lstrip(b"\0")):  # padding between streams
                    break
                stream = _decompressor(kind)
            try:
                unpacked = stream.decompress(data, sources.BUFFER_BYTES)
            except Exception as error:  # each library has a class of its own
                raise NceLmError(
                    f"{name} is incomplete or damaged {kind} data ({error}). {advice}"
                ) from None
            if unpacked:
                yield unpacked
            data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    if stream:
        raise NceLmError(f"{name} is incomplete: its {kind} data is truncated. {advice}")


def _decompressor(kind: str) -> Any:
    if kind != "zstd":
        return {"gzip": _Gzip, "bzip2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor}[kind]()
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large dumps are often made with `zstd --long=31`.
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


class _Gzip:
    """zlib's decompressor, with the interface of the others."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(wbits=31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        unpacked = self._stream.decompress(self._stream.unconsumed_tail + data, max_length)
        self.needs_input = len(unpacked) < max_length
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        return unpacked

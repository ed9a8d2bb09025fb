"""Opens a source for reading as text: decompresses it, and finds out what it contains."""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from nce_lm.config.schema import InputConfig
from nce_lm.io.compression import detect_compression
from nce_lm.io.encodings import TextFormat, detect_text_format
from nce_lm.io.files import Source, decompress_source
from nce_lm.io.lookalikes import PARQUET_SIGNATURE, refuse_binary_formats

# A compressed file is fed to the decompressor in pieces this small, so that the count of the bytes
# that have been fed, which a progress bar shows, stays close to the text that has come out.
_COMPRESSED_PIECE_BYTES = 1 << 14


class SourceContents(NamedTuple):
    """A source's contents, and what its start shows about them."""

    blocks: Iterator[bytes]  # All of the contents, decompressed but not yet decoded.
    text_format: TextFormat = TextFormat("utf-8")
    head: str = ""  # The start of the text, decoded and with LF line ends.
    is_parquet: bool = False


def open_source(
    source: Source,
    config: InputConfig,
    on_read: Callable[[int], None] | None = None,
    accepts_parquet: bool = False,
) -> SourceContents:
    """Open a source, and raise NceLmError unless it is text or, where that is accepted, Parquet.

    `on_read` is called with the stored size of each block that is read, before decompression.
    """
    blocks = _read_stored_blocks(source)
    if on_read:
        blocks = _report_sizes(blocks, on_read)
    if source.sentences:
        return SourceContents(blocks)
    head, blocks = decompress_source(source, blocks)
    if not config.plain:
        if accepts_parquet and re.match(PARQUET_SIGNATURE, head):
            return SourceContents(blocks, is_parquet=True)
        refuse_binary_formats(head, source.name)
    is_pipe = source.size is None
    text_format, head_text = detect_text_format(head, source.name, config.encoding, is_pipe)
    return SourceContents(blocks, text_format, head_text)


def _read_stored_blocks(source: Source) -> Iterator[bytes]:
    """Yield a source's blocks, cut into small pieces if it is a compressed file."""
    blocks = source.blocks()
    first_block = next(blocks, None)
    if first_block is None:
        return
    is_compressed_file = source.size and detect_compression(first_block)
    blocks = chain([first_block], blocks)
    if not is_compressed_file:
        yield from blocks
        return
    for block in blocks:
        for start in range(0, len(block), _COMPRESSED_PIECE_BYTES):
            yield block[start : start + _COMPRESSED_PIECE_BYTES]


def _report_sizes(blocks: Iterator[bytes], on_read: Callable[[int], None]) -> Iterator[bytes]:
    for block in blocks:
        on_read(len(block))
        yield block

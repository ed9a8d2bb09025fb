"""Checksums, by 64-bit XXH3. They show that data was damaged or changed, but can be forged."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path

import xxhash

_READ_BYTES = 1 << 20


def checksum_bytes(pieces: Iterable[bytes | memoryview]) -> str:
    """Return the checksum of the pieces joined together, as 16 hexadecimal digits."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def checksum_file(path: Path) -> str:
    """Return the checksum of a file's contents."""
    with path.open("rb") as file:
        return checksum_bytes(iter(partial(file.read, _READ_BYTES), b""))

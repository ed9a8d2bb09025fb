"""Writes that leave either the old file or the whole new one, and checks on files."""

import json
import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is on disk."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def checksum(path: Path) -> int:
    """CRC-32"""
    crc = 0
    with path.open("rb") as file:
        for part in checked_parts(path.stat().st_size):
            file.seek(part.start)
            crc = zlib.crc32(file.read(part.stop - part.start), crc)
    return crc


def checked_parts(size: int) -> Iterator[slice]:
    """What a checksum covers. Of over 128 MiB it is only that much, spread over the whole."""
    return (slice(at, at + (1 << 20)) for at in range(0, size, (1 + (size >> 27)) << 20))

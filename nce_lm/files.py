"""Writes that leave either the old file or the whole new one, and checks on files."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_DRAFT = ".nce-lm-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once it is on disk."""
    # In a folder of its own, which also catches any temporary file of the writer's.
    draft = Path(tempfile.mkdtemp(".tmp", _DRAFT, path.parent), path.name)
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)


def remove_drafts(folder: Path) -> None:
    """Those that a killed process left. Nothing else may be writing there."""
    for draft in folder.glob(f"{_DRAFT}*.tmp"):
        shutil.rmtree(draft, ignore_errors=True)


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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

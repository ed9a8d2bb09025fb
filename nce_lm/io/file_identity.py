"""Tells whether two names are the same file, and whether a file is still as it was written."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_BLOCK_BYTES = 1 << 20


def file_id(file: Path | int) -> tuple[int, int] | None:
    """Return the device and inode of a regular file, given its path or descriptor, or else None."""
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def file_stamp(path: Path) -> list[int]:
    """Return a file's size and time of modification, which writing changes and moving does not.

    It is a list so that it equals itself after being stored as JSON.
    """
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def is_truncated_copy(path: Path, whole: Path) -> bool:
    """Return whether a file is what a crash could leave of `whole`: cut short, or zero-padded."""
    with path.open("rb") as file, whole.open("rb") as whole_file:
        while block := file.read(_BLOCK_BYTES):
            if not whole_file.read(_BLOCK_BYTES).startswith(block.rstrip(b"\0")):
                return False
    return True

"""Writes and deletes files so that they are there whole or not at all, even after a crash.

A file is first written as a *draft*, in a hidden folder beside its destination, and then renamed.
The writer holds a lock in that folder, which the system releases if the writer is killed. So a
later process can tell an abandoned draft from one that is still being written, and remove it.
"""

import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.strings import format_json
from nce_lm.io.permissions import InputOrigin, restrict_permissions

# A draft's folder is named .nce-lm-<checksum of the destination's name>-<random>.tmp.
_DRAFT_PREFIX = ".nce-lm-"
_DRAFT_SUFFIX = ".tmp"
# On a file system with no locks, a draft that has not been written for a day counts as abandoned.
_ABANDONED_SECONDS = 24 * 60 * 60


@contextmanager
def write_atomically(path: Path, made_from: Sequence[InputOrigin]) -> Iterator[Path]:
    """Yield a draft's path to write to. If the block succeeds, the draft replaces `path`.

    The new file is no easier to read than `made_from`, or than the file that it replaces.
    """
    with _draft_folder(path) as folder:
        draft = folder / path.name
        yield draft
        origins = [*made_from, path] if path.exists() else made_from
        with draft.open("rb+") as file:
            restrict_permissions(draft, origins, path.parent)
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)


def write_text(path: Path, text: str, made_from: Sequence[InputOrigin]) -> None:
    """Write text in UTF-8, atomically."""
    with write_atomically(path, made_from) as draft:
        draft.write_bytes(text.encode())


def write_json(path: Path, value: Any, made_from: Sequence[InputOrigin]) -> None:
    """Write a value as JSON, atomically."""
    write_text(path, format_json(value), made_from)


def delete_folder(folder: Path) -> None:
    """Delete a folder, if it exists. It is first renamed as a draft, so it is never half there."""
    draft_name = f"{_draft_prefix(folder.name)}{secrets.token_hex(4)}{_DRAFT_SUFFIX}"
    with suppress(FileNotFoundError):
        draft_folder = folder.rename(folder.with_name(draft_name))
        shutil.rmtree(draft_folder, ignore_errors=True)


def list_drafts(folder: Path) -> list[Path]:
    """Return the drafts' folders in a folder, whether or not they are abandoned."""
    return list(folder.glob(f"{_DRAFT_PREFIX}*{_DRAFT_SUFFIX}"))


def remove_abandoned_drafts(
    folder: Path, file_name: str = "", find_drafts: Callable[[Path], list[Path]] = list_drafts
) -> None:
    """Remove the drafts that killed processes left in a folder: those of one file, or of all.

    A caller that writes many files can give a cached `find_drafts`, to search the folder only once.
    """
    for draft_folder in find_drafts(folder):
        if file_name and not draft_folder.name.startswith(_draft_prefix(file_name)):
            continue
        with suppress(OSError):
            _remove_if_abandoned(draft_folder)


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on a folder, after waiting for any other process that holds it.

    On a file system with no locks, the block runs unlocked.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # Closing is not enough if a forked child has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextmanager
def _draft_folder(path: Path) -> Iterator[Path]:
    """Yield a private folder beside `path`, for its draft and any temporary files of the writer.

    The folder is locked until the block ends or the process dies, so that other processes spare it.
    One of them may still remove it in the moment before it is locked, and then another is made.
    """
    prefix = _draft_prefix(path.name)
    while True:
        folder = Path(tempfile.mkdtemp(suffix=_DRAFT_SUFFIX, prefix=prefix, dir=path.parent))
        try:
            try:
                lock = _lock_path(folder).open("ab")
            except FileNotFoundError:  # The folder was removed before its lock file was made.
                continue
            with lock:
                with suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if _lock_path(folder).exists():  # It was not removed while we waited for the lock.
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(draft_folder: Path) -> None:
    """Remove a draft's folder unless its writer holds the lock. With no locks, its age decides."""
    if draft_folder.is_symlink() or _lock_path(draft_folder).is_symlink():
        return
    with _lock_path(draft_folder).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # Its writer is alive.
            return
        except OSError:  # The file system has no locks.
            last_written = max(path.stat().st_mtime for path in draft_folder.iterdir())
            if time.time() - last_written < _ABANDONED_SECONDS:
                return
        shutil.rmtree(draft_folder, ignore_errors=True)
    draft_folder.rmdir()  # NFS keeps the folder for as long as the lock file is open.


def _lock_path(draft_folder: Path) -> Path:
    """Return the lock file in a draft's folder. Its random name cannot be that of the output."""
    return draft_folder / f"{draft_folder.name}.lock"


def _draft_prefix(destination_name: str) -> str:
    """Return how the folders of a file's drafts are named, up to their random part."""
    return f"{_DRAFT_PREFIX}{checksum_bytes([os.fsencode(destination_name)])}-"


def _sync_folder(folder: Path) -> None:
    """Make a rename in the folder outlast a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

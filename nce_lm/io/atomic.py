"""Writes and deletes files so that they are there whole or not at all, even after a crash.

A file is first written as a *draft*, in a hidden folder beside its destination, and then renamed.
The writer holds a lock in that folder, which the system releases if the writer is killed. So a
later process can tell an abandoned draft from one that is still being written, and remove it.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.strings import format_json
from nce_lm.base.workers import map_with_thread_each
from nce_lm.io.permissions import InputOrigin, PermissionLimiter

# A draft's folder is named .nce-lm-<checksum of its first destination's name>-<random>.tmp.
_DRAFT_PREFIX = ".nce-lm-"
_DRAFT_SUFFIX = ".tmp"
# On a file system with no locks, a draft that has not been written for a day counts as abandoned.
_ABANDONED_SECONDS = 24 * 60 * 60
# So many files are synced at once, since the system merges their waits. It was tuned on ext4.
_SYNC_THREADS = 8


class DraftGroup:
    """Drafts that share their hidden folders, and that wait for the disk together.

    Each goes through `add`, `finish` and `publish`. The end of a `with` block deletes the others.
    """

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._drafts: dict[Path, Path] = {}  # By their destinations.
        # These two have an entry for each folder that has a destination.
        self._draft_folders: dict[Path, Path] = {}
        self._limiters: dict[Path, PermissionLimiter] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def num_folders(self) -> int:
        return len(self._draft_folders)

    def has_folder(self, folder: Path) -> bool:
        """Return whether a draft has been added for any file in that folder."""
        return folder in self._draft_folders

    def add(self, path: Path) -> Path:
        """Return the path of a draft to write, which is to replace `path`."""
        folder = path.parent
        if not self.has_folder(folder):
            self._draft_folders[folder] = self._cleanup.enter_context(_draft_folder(path))
            self._limiters[folder] = PermissionLimiter(folder)
        draft = self._draft_folders[folder] / path.name
        self._drafts[path] = draft
        return draft

    def finish(self, path: Path, made_from: Sequence[InputOrigin]) -> None:
        """Make a written draft no easier to read than `made_from`, or than what it will replace."""
        origins = [*made_from, path] if path.exists() else made_from
        self._limiters[path.parent].restrict(self._drafts[path], origins)

    def publish(self, *stages: Sequence[Path]) -> None:
        """Replace those paths with their drafts. Each stage is on disk before the next appears."""
        self._sync_drafts([path for stage in stages for path in stage])
        for stage in stages:
            self._replace(stage)

    def publish_as_one(self) -> None:
        """Publish every draft, as the files of one output whose parts make sense only together.

        Several files cannot be renamed at once. So a kill may leave some of them missing, but it
        never leaves an old one beside a new one, which a reader could not notice.
        """
        paths = list(self._drafts)
        if not paths:
            return
        if len(paths) == 1:
            self.publish(paths)
            return
        self._sync_drafts(paths)
        with lock_folder(paths[0].parent):  # Another process may be publishing the same output.
            for path in paths[1:]:
                path.unlink(missing_ok=True)
            self._replace(paths)

    def _sync_drafts(self, paths: Sequence[Path]) -> None:
        drafts = [self._drafts[path] for path in paths]
        num_threads = min(len(drafts), _SYNC_THREADS)
        map_with_thread_each(_sync_files, [drafts[i::num_threads] for i in range(num_threads)])

    def _replace(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._drafts[path].replace(path)
        for folder in {path.parent for path in paths}:
            _sync_folder(folder)


@contextmanager
def write_atomically(path: Path, made_from: Sequence[InputOrigin]) -> Iterator[Path]:
    """Yield a draft's path to write to. If the block succeeds, the draft replaces `path`.

    The new file is no easier to read than `made_from`, or than the file that it replaces.
    """
    with DraftGroup() as drafts:
        yield drafts.add(path)
        drafts.finish(path, made_from)
        drafts.publish([path])


def write_text(path: Path, text: str, made_from: Sequence[InputOrigin]) -> None:
    """Write text in UTF-8, atomically."""
    with write_atomically(path, made_from) as draft:
        draft.write_bytes(text.encode())


def write_json(path: Path, value: Any, made_from: Sequence[InputOrigin]) -> None:
    """Write a value as JSON, atomically."""
    write_text(path, format_json(value), made_from)


def delete_folder(folder: Path) -> None:
    """Delete a folder, if it exists. It is first renamed as a draft, so it is never half there."""
    draft_name = f"{_draft_prefix(folder.name)}{os.urandom(4).hex()}{_DRAFT_SUFFIX}"
    with suppress(FileNotFoundError):
        draft_folder = folder.rename(folder.with_name(draft_name))
        shutil.rmtree(draft_folder, ignore_errors=True)


def list_drafts(folder: Path) -> list[Path]:
    """Return the drafts' folders in a folder, whether or not they are abandoned."""
    return list(folder.glob(f"{_DRAFT_PREFIX}*{_DRAFT_SUFFIX}"))


def remove_abandoned_drafts(folder: Path, file_name: str = "") -> None:
    """Remove the drafts that killed processes left in a folder: those of one file, or of all."""
    for draft_folder in list_drafts(folder):
        if file_name and not draft_folder.name.startswith(_draft_prefix(file_name)):
            continue
        with suppress(OSError):
            _remove_if_abandoned(draft_folder)


def lock_folder(folder: Path) -> AbstractContextManager[None]:
    """Hold an exclusive lock on a folder, after waiting for any other process that holds it.

    On a file system with no locks, the block runs unlocked.
    """
    return _hold_lock(folder, os.O_RDONLY, should_wait=True)


def lock_file(path: Path, should_wait: bool) -> AbstractContextManager[None]:
    """Do as `lock_folder` does for a file, which is created if need be.

    If another process has the lock, and this one is not to wait, raise BlockingIOError.
    """
    return _hold_lock(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, should_wait)


@contextmanager
def _hold_lock(path: Path, open_flags: int, should_wait: bool) -> Iterator[None]:
    descriptor = os.open(path, open_flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if should_wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:  # The file system has no locks.
            pass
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


def _sync_files(paths: Sequence[Path]) -> None:
    for path in paths:
        with path.open("rb+", buffering=0) as file:
            os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Make a rename in the folder outlast a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

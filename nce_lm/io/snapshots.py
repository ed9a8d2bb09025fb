"""Private copies of model files, so that nothing done to a file can affect a model in use.

A mapped file shows every later write to it, and reading past its end after a truncation kills the
process. So a model's own file is never mapped. Its *snapshot* is mapped instead: a copy in a
folder that only this user can enter, which is written once and never again.

Processes that load the same file use the same snapshot, and so share one copy in memory. Each
holds a shared lock on it, which the system releases even if the process is killed. A snapshot that
nobody has locked is deleted. Locks and names only decide whether memory is shared. Correctness
does not depend on them, because a process compares a snapshot with the file before it reuses it,
and deleting a snapshot does not disturb those who have it open.
"""

import errno
import fcntl
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from nce_lm.base.checksums import checksum_bytes
from nce_lm.base.errors import NceLmError

# A smaller file is read into memory, since a process's own copy of it hardly counts.
MIN_SHARED_BYTES = 1 << 20

_BLOCK_BYTES = 1 << 18  # Two of these fit the processor's cache, to be compared.
# Linux keeps a file in huge pages if it is written in blocks of their size. Look-ups at random
# places then need far fewer translations of addresses.
_HUGE_PAGE_BYTES = 1 << 21
_ATTEMPTS = 3  # Each fails only by losing a race with another process, so a few are enough.


def map_snapshot(path: Path, access: int = mmap.ACCESS_READ) -> mmap.mmap:
    """Return the file's present contents, as memory that no later change to the file affects.

    `access` is mmap.ACCESS_READ or mmap.ACCESS_COPY. An empty file raises ValueError.
    """
    with path.open("rb") as source, ensure_unchanged(source.fileno(), path):
        size = os.fstat(source.fileno()).st_size
        if size == 0:
            raise ValueError("it is empty")
        snapshot = _open_shared_snapshot(source) if size >= MIN_SHARED_BYTES else None
        if snapshot is None:
            return _read_into_memory(source, size)
        data = mmap.mmap(snapshot.fileno(), 0, access=access)
        weakref.finalize(data, _release_snapshot, snapshot, os.getpid())
        return data


def snapshot_path(path: Path, owner: object) -> Path | None:
    """Return a name under which a library can open a snapshot of the file, while `owner` lives.

    Return None if no snapshot can be made, as on a full disk.
    """
    with path.open("rb") as source, ensure_unchanged(source.fileno(), path):
        snapshot = _open_shared_snapshot(source)
        if snapshot is None:
            return None
        weakref.finalize(owner, _release_snapshot, snapshot, os.getpid())
        return path_of_open_file(snapshot)


def path_of_open_file(file: BinaryIO) -> Path:
    """Return a name for an open file, which holds even if the file is deleted or has no name."""
    file.seek(0)  # On macOS, opening this name continues from the file's present position.
    return Path(f"/dev/fd/{file.fileno()}")


@contextmanager
def ensure_unchanged(file: Path | int, name: object) -> Iterator[None]:
    """Raise NceLmError if the file, given by its path or descriptor, changes during the block.

    That error replaces any that the block raises, since the change is then its likely cause.
    """
    before = _file_version(file)
    try:
        yield
    except Exception:
        _refuse_if_changed(file, before, name)
        raise
    _refuse_if_changed(file, before, name)


def remove_unused_snapshots() -> None:
    """Delete the snapshots that no process is using, such as those that a killed process left."""
    for folder in _snapshot_folders():
        with suppress(OSError):
            _refuse_unless_private(folder)
            for path in folder.iterdir():
                with suppress(OSError), path.open("rb+") as snapshot:
                    fcntl.flock(snapshot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()


def _snapshot_folders() -> list[Path]:
    """Return the folders for snapshots, best first. Read-only containers may have only the last."""
    parents = [os.environ.get("TMPDIR") or "/tmp", "/dev/shm"]
    return [Path(parent, f"nce-lm-snapshots-{os.geteuid()}") for parent in parents]


def _refuse_unless_private(folder: Path) -> None:
    """Raise OSError unless it is a real folder that only this user can enter."""
    status = folder.lstat()
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    if not is_ours or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError(f"{folder} is not private")


def _open_shared_snapshot(source: BinaryIO) -> BinaryIO | None:
    """Return a complete snapshot of the source, open and locked, or None if none can be made."""
    name = checksum_bytes([repr(_file_version(source.fileno())).encode()])
    for folder in _snapshot_folders():
        with suppress(OSError):  # The folder is read-only, full or someone else's, or has no locks.
            folder.mkdir(0o700, exist_ok=True)
            _refuse_unless_private(folder)
            for _ in range(_ATTEMPTS):
                snapshot = _reuse_snapshot(folder / name, source) or _create_snapshot(
                    folder / name, source
                )
                if snapshot:
                    return snapshot
    return None


def _reuse_snapshot(path: Path, source: BinaryIO) -> BinaryIO | None:
    """Open and lock the snapshot at that path, if there is one and it equals the source."""
    with ExitStack() as stack:
        try:
            snapshot = stack.enter_context(path.open("rb"))
        except FileNotFoundError:
            return None
        fcntl.flock(snapshot, fcntl.LOCK_SH)  # This waits for a process that is still copying.
        if not _have_same_contents(snapshot, source):
            # Its writer was killed, or the source has changed in a way that its times do not show.
            path.unlink(missing_ok=True)
            return None
        stack.pop_all()  # Leave it open, and so locked, for the caller.
        return snapshot


def _create_snapshot(path: Path, source: BinaryIO) -> BinaryIO | None:
    """Copy the source to a new snapshot at that path. Return None if another process was first."""
    if shutil.disk_usage(path.parent).free < os.fstat(source.fileno()).st_size:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    with ExitStack() as stack:
        snapshot = stack.enter_context(os.fdopen(descriptor, "rb+"))
        try:
            # It is locked before it gets its name, so whoever finds it waits until it is complete.
            fcntl.flock(snapshot, fcntl.LOCK_EX)
            os.link(draft, path)
        except (FileExistsError, FileNotFoundError):
            return None
        finally:
            Path(draft).unlink(missing_ok=True)
        try:
            source.seek(0)
            shutil.copyfileobj(source, snapshot, _HUGE_PAGE_BYTES)
            snapshot.flush()
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        finally:
            fcntl.flock(snapshot, fcntl.LOCK_SH)
        stack.pop_all()  # Leave it open, and so locked, for the caller.
        return snapshot


def _release_snapshot(snapshot: BinaryIO, owner_pid: int) -> None:
    """Stop using a snapshot, and delete it if no other process uses it."""
    is_forked_child = os.getpid() != owner_pid
    if not is_forked_child:  # A child's lock is its parent's, and must stay.
        with suppress(OSError):
            fcntl.flock(snapshot, fcntl.LOCK_UN)
    snapshot.close()
    remove_unused_snapshots()


def _read_into_memory(source: BufferedReader, size: int) -> mmap.mmap:
    """Return a copy that only this process and its forked children share."""
    data = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    source.seek(0)
    source.readinto(data)
    return data


def _have_same_contents(first: BinaryIO, second: BinaryIO) -> bool:
    first.seek(0)
    second.seek(0)
    while True:
        block = first.read(_BLOCK_BYTES)
        if block != second.read(_BLOCK_BYTES):
            return False
        if not block:
            return True


def _file_version(file: Path | int) -> tuple[int, ...] | None:
    """Return numbers that change when the file is written or replaced, or None if it is gone."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):  # A pipe's times change whenever it is written to.
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _refuse_if_changed(file: Path | int, before: tuple[int, ...] | None, name: object) -> None:
    if _file_version(file) != before:
        raise NceLmError(
            f"{name} changed while it was being read. Try again when it is complete."
        ) from None

"""The one rule for all that is written.

A file appears whole or not at all. It is no easier to read than those that it is made from. And it
takes the place of nothing but an earlier output of its kind, unless the user says so.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nce_lm.base.errors import ConfigError, NceLmError, cannot_write
from nce_lm.base.system import as_json, cache_folder, checksum_of

# A file, or its descriptor. None is text from a pipe or a program, which could be anybody's secret.
Input = Path | int | None

PRIVATE: Sequence[Input] = (None,)
RECEIPTS = "outputs"  # a folder in the cache

_DRAFT = ".nce-lm-"
_OWNER, _GROUP, _OTHERS = 0o700, 0o070, 0o007
_BLOCK = 1 << 20
_STAMPS_IN_RECEIPT = 64  # more than the processes that are likely to write one file at once
_ABANDONED_SECONDS = 86400  # after this long, a draft that cannot be locked is taken for abandoned


@dataclass(frozen=True)
class Target:
    """A file that the user has named."""

    path: Path
    kind: str  # as in "an earlier …"
    made_from: Sequence[Input]
    overwrite: bool = False
    is_earlier: Callable[[Path], bool] | None = None  # if it can be told without a receipt

    def check(self) -> None:
        """Fails at once where writing would fail in the end."""
        path = self.path
        if path.is_dir():
            raise NceLmError(f"cannot write to {path}: it is a folder. Name a file.")
        if self._is_device or self._descriptor is not None:
            return
        if path.exists():
            refuse_replacing(path, [*self.made_from, *files_of_run(path.resolve().parent)])
            ours = self.is_earlier(path) if self.is_earlier else file_stamp(path) in self._stamps
            if path.stat().st_size and not (self.overwrite or ours):
                raise ConfigError(
                    f"{path} exists, and is not an earlier {self.kind} as nce-lm left it. Name a "
                    "new file, or add --overwrite."
                )
        with self._explained():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a path to write to. A pipe or a device is written to directly."""
        self.check()
        with self._explained():
            if self._is_device:
                yield self.path
                return
            if self._descriptor is not None:  # opening it by name would empty its file
                with tempfile.NamedTemporaryFile() as file:
                    yield Path(file.name)
                    with open(self._descriptor, "wb", closefd=False) as stream:
                        shutil.copyfileobj(file, stream)
                return
            path = self.path.resolve()
            remove_drafts(path.parent, path.name)
            with atomic(path, self.made_from) as draft:
                yield draft
                self.check()  # a file may have come meanwhile
                if not self.is_earlier:
                    self._keep_receipt(draft)

    @property
    def _is_device(self) -> bool:
        return self.path.exists() and not self.path.is_file()

    @property
    def _descriptor(self) -> int | None:
        name = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}.get(str(self.path))
        found = re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name or str(self.path))
        return int(found[1]) if found else None

    @property
    def _receipt(self) -> Path:
        name = checksum_of([os.fsencode(self.path.resolve()), self.kind.encode()])
        return cache_folder() / RECEIPTS / name

    @property
    def _stamps(self) -> list[list[int]]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return list(json.loads(self._receipt.read_bytes())["stamps"])
        return []

    def _keep_receipt(self, draft: Path) -> None:
        """Record in the cache that the draft is an output of this kind.

        The receipt keeps its earlier stamps too, because this draft may never take the file's
        place, or another process may be about to put its own draft there. Without a receipt, the
        next command only asks for --overwrite.
        """
        with suppress(OSError):
            make_folder(cache_folder(), PRIVATE)
            make_folder(self._receipt.parent, PRIVATE)
            with taking_turns(self._receipt.parent):
                stamps = [*self._stamps, file_stamp(draft)][-_STAMPS_IN_RECEIPT:]
                facts = {"path": str(self.path.resolve()), "stamps": stamps}
                write_json(self._receipt, facts, PRIVATE)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # of standard output
            raise
        except OSError as error:
            raise cannot_write(self.path, error) from None


def refuse_replacing(path: Path, needed: Iterable[Input]) -> None:
    """Not even --overwrite allows that."""
    if (file := identity(path)) and any(x is not None and identity(x) == file for x in needed):
        raise ConfigError(f"{path} is an input, or one of a run's files. Name a new file.")


def files_of_run(folder: Path) -> list[Path]:
    """Those that its manifest lists, and those that training adds."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        names = json.loads((folder / "run.json").read_bytes())["checksums"]
        later = "run.json", "report.json", "metrics.jsonl", "*.safetensors"
        return [folder / x for x in names] + [x for name in later for x in folder.glob(name)]
    return []


@contextmanager
def atomic(path: Path, made_from: Sequence[Input]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once it is on disk."""
    with _draft_folder(path) as folder:
        draft = folder / path.name
        yield draft
        origins = [*made_from, path] if path.exists() else made_from
        with draft.open("rb+") as file:
            restrict(draft, origins, path.parent)
            os.fsync(file.fileno())
        draft.replace(path)
        _sync_folder(path.parent)


@contextmanager
def _draft_folder(path: Path) -> Iterator[Path]:
    """Yield a private folder beside `path`, for its draft and any temporary files of the writer.

    The folder is locked until the block ends or the process dies, so `remove_drafts` spares it.
    """
    while True:
        folder = Path(tempfile.mkdtemp(".tmp", _draft_of(path.name), path.parent))
        try:
            try:
                lock = _lock_file_of(folder).open("ab")
            except FileNotFoundError:  # Another process removed the folder before it was locked.
                continue
            with lock:
                with suppress(OSError):  # Some file systems have no locks.
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if _lock_file_of(folder).exists():
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Wait until no other process is in such a block for that folder, if it can be locked."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # Closing is not enough if a forked child has the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def write_text(path: Path, text: str, made_from: Sequence[Input]) -> None:
    with atomic(path, made_from) as draft:
        draft.write_bytes(text.encode())


def write_json(path: Path, value: Any, made_from: Sequence[Input]) -> None:
    write_text(path, as_json(value), made_from)


def make_folder(path: Path, made_from: Sequence[Input]) -> None:
    """One that is there already stays as it is."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_dir():
        path.mkdir(exist_ok=True)
        restrict(path, made_from, path.parent)


def restrict(path: Path, made_from: Sequence[Input], folder: Path) -> None:
    """Shuts out whoever cannot read all of those. It is to lie in that folder."""
    status, guarding = path.stat(), {*(folder.resolve() / "_").parents}
    allowed = _OWNER | _GROUP | _OTHERS
    for origin in made_from:
        allowed &= _readers_of(origin, status.st_gid, guarding)
    if status.st_mode & 0o777 & ~allowed:
        with suppress(PermissionError):  # a file system that has no modes
            path.chmod(stat.S_IMODE(status.st_mode) & (0o7000 | allowed))


def _readers_of(origin: Input, group: int, guarding: set[Path]) -> int:
    """As a mask of modes. The folders above a file guard it too, but for those that are already
    `guarding` the output.
    """
    with suppress(OSError):
        if origin is not None and identity(origin):
            above = {*origin.resolve().parents} - guarding if isinstance(origin, Path) else ()
            needs = [(os.stat(origin), 4), *((x.stat(), 1) for x in above)]  # noqa: PTH116
            for_group = [bool(x.st_mode >> 3 & bit) for x, bit in needs]
            for_others = [bool(x.st_mode & bit) for x, bit in needs]
            if all(for_group + for_others):
                return _OWNER | _GROUP | _OTHERS
            rows = zip(needs, for_group, for_others, strict=True)
            if all(own and (others or x.st_gid == group) for (x, _), own, others in rows):
                return _OWNER | _GROUP
    return _OWNER


def identity(file: Path | int) -> tuple[int, int] | None:
    """Of a regular file, under whatever name."""
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def file_stamp(path: Path) -> list[int]:
    """It changes when the file does, and not when it is moved."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def is_start_of(path: Path, whole: Path) -> bool:
    """Whether it has nothing that the other lacks, as when a crash has cut or padded it."""
    with path.open("rb") as file, whole.open("rb") as other:
        while block := file.read(_BLOCK):
            if not other.read(_BLOCK).startswith(block.rstrip(b"\0")):
                return False
    return True


def discard(folder: Path) -> None:
    """It is there whole or not at all, since it becomes a draft first."""
    with suppress(FileNotFoundError):
        draft = folder.rename(
            folder.with_name(f"{_draft_of(folder.name)}{secrets.token_hex(4)}.tmp")
        )
        shutil.rmtree(draft, ignore_errors=True)


def drafts_in(folder: Path) -> list[Path]:
    return list(folder.glob(f"{_DRAFT}*.tmp"))


def remove_drafts(
    folder: Path, name: str = "", listing: Callable[[Path], list[Path]] = drafts_in
) -> None:
    """Remove the drafts that killed processes left in a folder: those of one file, or of all."""
    for draft in listing(folder):
        if name and not draft.name.startswith(_draft_of(name)):
            continue
        with suppress(OSError):
            _remove_if_abandoned(draft)


def _remove_if_abandoned(draft: Path) -> None:
    """Remove a draft's folder unless its writer holds the lock. With no locks, its age decides."""
    if draft.is_symlink() or _lock_file_of(draft).is_symlink():
        return
    with _lock_file_of(draft).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        except OSError:
            last_written = max(path.stat().st_mtime for path in draft.iterdir())
            if time.time() - last_written < _ABANDONED_SECONDS:
                return
        shutil.rmtree(draft, ignore_errors=True)
    draft.rmdir()  # NFS keeps the folder for as long as the lock file is open.


def _lock_file_of(draft: Path) -> Path:
    """Return the lock file in a draft's folder. Its random name cannot be that of the output."""
    return draft / f"{draft.name}.lock"


def _draft_of(name: str) -> str:
    return f"{_DRAFT}{checksum_of([os.fsencode(name)])}-"


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""Keeps prepared corpora between runs, in private and within a bound.

An entry is named after the text and the settings that made it, is built under another name, and
appears by one rename. A shortcut leads to it from the files' sizes and times, so that unchanged
files need not be read to find it.
"""

import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nce_lm import units
from nce_lm.errors import ConfigError, NceLmError, remedy
from nce_lm.outputs import PRIVATE, RECEIPTS, make_folder, restrict, write_json
from nce_lm.sources.files import Source
from nce_lm.system import cache_folder, checksum, matches

# Part of every name, and so of what an unfinished run knows its corpus by.
FORMAT_VERSION = 1
# A file written this recently could change again without its timestamps showing it.
SETTLING_SECONDS = 2.0

USUAL_SIZE = "10GB"

_KEY = "[0-9a-f]" * 32  # the folder may hold the user's own things too
_MANIFEST = "manifest.json"
_ABANDONED_SECONDS = 7 * 86400


@contextmanager
def using_cache() -> Iterator[Path]:
    """Yields the folder, and explains any failure to write there."""
    folder = cache_folder()
    try:
        make_folder(folder, PRIVATE)
        yield folder
    except OSError as error:
        raise NceLmError(
            f"cannot write to the cache in {folder}: {error.strerror}. "
            f"{remedy(error)}, or set NCE_LM_CACHE to another folder."
        ) from None


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *parts]).encode()).hexdigest()[:32]


def fingerprint(sources: Sequence[Source]) -> str | None:
    """Changes whenever the files do. None if that cannot be promised, as for a pipe."""
    states = []
    for source in sources:
        if source.path is None or source.size is None:
            return None
        status = source.path.stat()
        if abs(time.time() - status.st_ctime) < SETTLING_SECONDS:
            return None
        # Unlike mtime, ctime cannot be set back.
        times = status.st_mtime_ns, status.st_ctime_ns
        states.append((str(source.path.resolve()), status.st_ino, status.st_size, *times))
    return key_of(states)


def read_shortcut(key: str) -> dict[str, Any] | None:
    return _read_json(cache_folder() / f"{key}.json")


def write_shortcut(key: str, shortcut: dict[str, Any]) -> None:
    write_json(cache_folder() / f"{key}.json", shortcut, PRIVATE)


def find_entry(key: str) -> Path | None:
    """The entry's folder, if it is there and whole."""
    folder = cache_folder() / key
    with suppress(OSError, ValueError, LookupError, TypeError):
        files = (_read_json(folder / _MANIFEST) or {})["files"]
        if {path.name for path in _files_of(folder)} == set(files) and all(
            (folder / name).stat().st_size == size and matches(folder / name, expected)
            for name, (size, expected) in dict(files).items()
        ):
            with suppress(OSError):
                os.utime(folder)  # it is now the last to be dropped
            return folder
    return None


@contextmanager
def new_entry(key: str) -> Iterator[Path]:
    """Yields an empty folder, which becomes the entry unless another process was first."""
    with new_draft() as draft:
        (folder := draft / "entry").mkdir(0o700)
        yield folder
        for path in folder.iterdir():
            with path.open("rb+") as file:
                restrict(path, PRIVATE, folder)
                os.fsync(file.fileno())
        write_json(folder / _MANIFEST, _manifest_of(folder), PRIVATE)
        entry = cache_folder() / key
        if entry.exists() and not find_entry(key):
            with suppress(FileNotFoundError):
                entry.rename(draft / "damaged")
        try:
            folder.rename(entry)
        except OSError:
            if not find_entry(key):
                raise


@contextmanager
def new_draft() -> Iterator[Path]:
    """A temporary folder that does not outlast a kill for long."""
    remove_abandoned_drafts()
    lock = _lock_of(draft := cache_folder() / f"draft-{secrets.token_hex(8)}")
    with suppress(OSError):  # a file system with no locks
        lock.acquire()
    try:
        draft.mkdir(0o700)
        yield draft
    finally:
        _remove(draft, lock)


def remove_abandoned_drafts() -> None:
    """The system drops a draft's lock when its process dies. With no locks, age has to tell."""
    for draft in filter(Path.is_dir, cache_folder().glob("draft-" + "[0-9a-f]" * 16)):
        with suppress(OSError):
            lock = _lock_of(draft)
            if time.time() - draft.stat().st_mtime < _ABANDONED_SECONDS:
                lock.acquire(blocking=False)
            _remove(draft, lock)


def most_bytes() -> int:
    given = os.environ.get("NCE_LM_CACHE_SIZE") or USUAL_SIZE
    if not (size := units.bytes_in(given)) and given.strip() != "0":
        raise ConfigError(f"NCE_LM_CACHE_SIZE cannot be {given!r:.60}. Give a size, such as 10GB.")
    return size


def tidy(in_use: str, room: int) -> None:
    """Drops the entries that have been unused for longest, until the rest fit, and whatever leads
    to something that is gone. It also shuts any that were left open to others.
    """
    folder, entries = cache_folder(), []
    for entry in folder.glob(_KEY):
        with suppress(OSError):
            if "files" in (_read_json(entry / _MANIFEST) or {}):
                size = sum(path.stat().st_size for path in entry.iterdir())
                entries.append((entry.name == in_use, entry.stat().st_mtime_ns, size, entry))
                restrict(entry, PRIVATE, folder)
    for is_in_use, _, size, entry in sorted(entries, reverse=True):
        if (room := room - size) < 0 and not is_in_use:
            with suppress(OSError), new_draft() as draft:
                entry.rename(draft / "dropped")
    links = [(x, "entry") for x in folder.glob(f"{_KEY}.json")]
    for path, key in links + [(x, "path") for x in folder.glob(f"{RECEIPTS}/*")]:
        with suppress(OSError, LookupError, TypeError):
            if not (folder / (_read_json(path) or {})[key]).exists():
                path.unlink()


def _manifest_of(folder: Path) -> dict[str, Any]:
    files = {path.name: [path.stat().st_size, checksum(path)] for path in _files_of(folder)}
    return {"format_version": FORMAT_VERSION, "files": files}


def _files_of(folder: Path) -> list[Path]:
    return [x for x in folder.iterdir() if x.name != _MANIFEST and not x.name.startswith(".")]


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def _lock_of(draft: Path) -> Any:
    from filelock import FileLock  # which scoring need not wait for

    return FileLock(draft.with_suffix(".lock"), mode=0o600, fallback_to_soft=False)


def _remove(draft: Path, lock: Any) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release()

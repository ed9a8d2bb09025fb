"""Keeps prepared corpora between runs, in private and within a bound.

An entry is named after the text and the settings that made it, is built under another name, and
appears by one rename. A shortcut leads to it from the files' sizes and times, so that unchanged
files need not be read to find it.

A corpus can be rebuilt from its entry. So an entry lasts only while the files that it was made from
are unchanged, or while a run has a lease on it.
"""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, NceLmError, remedy
from nce_lm.base.system import cache_folder, checksum, matches
from nce_lm.io.files import Source
from nce_lm.io.outputs import PRIVATE, RECEIPTS, make_folder, restrict, write_json

# Part of every name, and so of what an unfinished run knows its corpus by.
FORMAT_VERSION = 1
# A file written this recently could change again without its timestamps showing it.
SETTLING_SECONDS = 2.0

USUAL_SIZE = "10GB"
IDS = "ids.int32"  # every entry has this file

_KEY = "[0-9a-f]" * 32  # the folder may hold the user's own things too
_DRAFT = "draft-" + "[0-9a-f]" * 16
_MANIFEST = "manifest.json"
_ORIGIN = ".origin.json"  # in an entry, but not in its manifest, since it may be replaced
_LEASE = "lease-"  # followed by a key, it names an empty file in a living draft
_ABANDONED_SECONDS = 7 * 86400


class FileState(NamedTuple):
    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # unlike mtime, it cannot be set back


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


def file_states(sources: Sequence[Source], others: Sequence[Path] = ()) -> list[FileState] | None:
    """Return the state of each source and each other file, or None if a source is no file."""
    if not all(source.is_file for source in sources):
        return None
    paths = [source.path for source in sources if source.path] + [*filter(Path.is_file, others)]
    return [_state_of(str(path.resolve())) for path in paths]


def fingerprint(sources: Sequence[Source]) -> str | None:
    """Changes whenever the files do. None if that cannot be promised, as for a pipe."""
    states = file_states(sources)
    if states is None:
        return None
    if any(abs(time.time() - state.ctime_ns / 1e9) < SETTLING_SECONDS for state in states):
        return None
    return key_of(states)


def _state_of(path: str) -> FileState:
    status = Path(path).stat()
    return FileState(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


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
    """Yield a temporary folder. If this process is killed, the next command removes it."""
    draft = cache_folder() / f"draft-{secrets.token_hex(8)}"
    # The lock comes first, so that no other process can find the folder unlocked.
    with os.fdopen(os.open(_lock_of(draft), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as lock:
        with suppress(OSError):  # a file system with no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            draft.mkdir(0o700)
            yield draft
        finally:
            _remove_draft(draft)


@contextmanager
def leasing() -> Iterator[Callable[[str], None]]:
    """Yield a function that keeps the entry of a key from being dropped, until this block ends."""
    with ExitStack() as stack:
        stack.callback(forget_stale_text)
        with using_cache():
            draft = stack.enter_context(new_draft())
        yield lambda key: (draft / f"{_LEASE}{key}").touch(0o600)


def record_origin(key: str, states: list[FileState] | None) -> None:
    """Let the entry outlast its run, for as long as those files stay as they are."""
    if states is not None:
        write_json(cache_folder() / key / _ORIGIN, {"files": states}, PRIVATE)


def forget_stale_text() -> None:
    """Remove what killed processes left, and each entry whose files are gone or have changed.

    An entry that was not made from files is stale as soon as no run uses it. Every command calls
    this, so it never fails, and does little more than look up each file's size and times.
    """
    with suppress(OSError, RuntimeError):  # the second is raised for a user with no home folder
        _remove_abandoned_drafts()
        _drop([entry for entry in _entries() if not _has_its_origin(entry)])


def most_bytes() -> int:
    given = os.environ.get("NCE_LM_CACHE_SIZE") or USUAL_SIZE
    if not (size := units.bytes_in(given)) and given.strip() != "0":
        raise ConfigError(f"NCE_LM_CACHE_SIZE cannot be {given!r:.60}. Give a size, such as 10GB.")
    return size


def tidy(in_use: str, room: int) -> None:
    """Drop the entries that have been unused for longest, until the rest fit, and whatever leads
    to something that is gone. Also make private any entry that was left open to others.
    """
    entries = []
    for entry in _entries():
        with suppress(OSError):
            size = sum(path.stat().st_size for path in entry.iterdir())
            entries.append((entry.name == in_use, entry.stat().st_mtime_ns, size, entry))
            restrict(entry, PRIVATE, cache_folder())
    for is_in_use, _, size, entry in sorted(entries, reverse=True):
        room -= size
        if room < 0 and not is_in_use:
            _drop([entry])
    _remove_dead_links(f"{_KEY}.json", "entry")
    _remove_dead_links(f"{RECEIPTS}/*", "path")


def _entries() -> list[Path]:
    """Return the entries' folders, even if they are damaged."""
    return [
        folder
        for folder in cache_folder().glob(_KEY)
        if os.access(folder / IDS, os.F_OK) or "files" in (_read_json(folder / _MANIFEST) or {})
    ]


def _has_its_origin(entry: Path) -> bool:
    """Whether the files that the entry was made from are all still as they were."""
    try:
        states = (_read_json(entry / _ORIGIN) or {})["files"]
        return all(_state_of(state[0]) == tuple(state) for state in states)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _drop(entries: list[Path]) -> None:
    """Remove those that no run is using. It needs no free space, since it makes no file."""
    for entry in entries:
        if not any(cache_folder().glob(f"{_DRAFT}/{_LEASE}{entry.name}")):
            # As a draft with no lock, it is removed later if this process is killed meanwhile.
            draft = cache_folder() / f"draft-{secrets.token_hex(8)}"
            with suppress(OSError):
                entry.rename(draft)
            _remove_draft(draft)
    if entries:
        _remove_dead_links(f"{_KEY}.json", "entry")


def _remove_dead_links(pattern: str, field: str) -> None:
    """Remove the JSON files of that pattern whose field names a path that is gone."""
    for path in cache_folder().glob(pattern):
        with suppress(OSError, LookupError, TypeError):
            if not (cache_folder() / (_read_json(path) or {})[field]).exists():
                path.unlink()


def _remove_abandoned_drafts() -> None:
    for draft in cache_folder().glob(_DRAFT):
        with suppress(OSError):
            if draft.is_dir() and _is_abandoned(draft):
                _remove_draft(draft)


def _is_abandoned(draft: Path) -> bool:
    """The system drops a draft's lock when its process dies. With no locks, age has to tell."""
    try:
        with _lock_of(draft).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except BlockingIOError:
        return False
    except OSError:
        return time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
    return True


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


def _lock_of(draft: Path) -> Path:
    return draft.with_suffix(".lock")


def _remove_draft(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        _lock_of(draft).unlink()

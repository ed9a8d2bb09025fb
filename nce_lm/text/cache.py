"""The corpus cache, which keeps prepared corpora between runs, privately and within a size limit.

The cache's folder holds:

    KEY/                   an *entry*: one prepared corpus. KEY hashes its text and its settings.
    KEY/manifest.json      the size and checksum of each of its files
    KEY/.origin.json       its *origin*: the state of the user's files that it was made from
    KEY.json               a *shortcut* to an entry. This KEY hashes the files' sizes and times, so
                           that unchanged files need not be read to find their entry.
    draft-X/, draft-X.lock a *draft*: a temporary folder, whose process holds the lock. An entry is
                           built in a draft, and appears by one rename.
    draft-X/lease-KEY      a *lease*, which keeps an entry from being dropped while a run uses it

The user's text can be recovered from an entry, and must not outlive the files that they delete. So
an entry lasts only while its origin is unchanged, or while a run has a lease on it.
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from nce_lm.base import units
from nce_lm.base.checksums import checksum_file
from nce_lm.base.errors import ConfigError, NceLmError, advice_for_write_error
from nce_lm.base.paths import cache_folder
from nce_lm.io.atomic import write_json
from nce_lm.io.files import Source
from nce_lm.io.outputs import RECEIPTS_FOLDER
from nce_lm.io.permissions import PRIVATE, make_folder, restrict_permissions

# It is part of every key. If it changes, an unfinished run no longer recognises its corpus.
FORMAT_VERSION = 1
# A file written this recently could change again without its timestamps showing it.
SETTLING_SECONDS = 2.0

DEFAULT_SIZE_LIMIT = "10GB"
IDS_FILE = "ids.int32"  # every entry has this file

# These patterns are strict, because the folder may hold the user's own things too.
_KEY_GLOB = "[0-9a-f]" * 32
_DRAFT_GLOB = "draft-" + "[0-9a-f]" * 16
_MANIFEST_FILE = "manifest.json"
_ORIGIN_FILE = ".origin.json"  # not listed in the manifest, since it may be replaced
_LEASE_PREFIX = "lease-"
# On a file system with no locks, a draft of this age is taken to be abandoned.
_ABANDONED_SECONDS = 7 * 86400

# Takes an entry's key, and keeps that entry from being dropped.
Lease = Callable[[str], None]


class FileState(NamedTuple):
    """What shows, without reading a file, whether it has changed."""

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # unlike mtime, it cannot be set back


@contextmanager
def open_cache_folder() -> Iterator[Path]:
    """Create and yield the cache's folder. An OSError in the block becomes a message about it."""
    folder = cache_folder()
    try:
        make_folder(folder, PRIVATE)
        yield folder
    except OSError as error:
        raise NceLmError(
            f"cannot write to the cache in {folder}: {error.strerror}. "
            f"{advice_for_write_error(error)}, or set NCE_LM_CACHE to another folder."
        ) from None


def make_key(*values: object) -> str:
    """Hash values that JSON can hold into 32 hexadecimal digits."""
    import hashlib  # It is slow to import, and scoring does not need it.

    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values]).encode()).hexdigest()[:32]


def read_file_states(
    sources: Sequence[Source], others: Sequence[Path] = ()
) -> list[FileState] | None:
    """Return the state of each source and each other file, or None if a source is not a file."""
    if not all(source.is_file for source in sources):
        return None
    paths = [source.path for source in sources if source.path]
    paths += [path for path in others if path.is_file()]
    return [_read_file_state(str(path.resolve())) for path in paths]


def make_files_key(sources: Sequence[Source]) -> str | None:
    """Return a key that changes whenever the files do.

    Return None if that cannot be promised, as for a pipe or a file that has only just been written.
    """
    states = read_file_states(sources)
    if states is None:
        return None
    if any(abs(time.time() - state.ctime_ns / 1e9) < SETTLING_SECONDS for state in states):
        return None
    return make_key(states)


def _read_file_state(path: str) -> FileState:
    status = Path(path).stat()
    return FileState(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def read_shortcut(key: str) -> dict[str, Any]:
    """Return what was written under that key, or an empty dictionary if it cannot be read."""
    return _read_json(cache_folder() / f"{key}.json")


def write_shortcut(key: str, shortcut: dict[str, Any]) -> None:
    write_json(cache_folder() / f"{key}.json", shortcut, PRIVATE)


def find_entry(key: str) -> Path | None:
    """Return the entry's folder and mark it as just used, or None if it is missing or damaged."""
    folder = cache_folder() / key
    if not _matches_manifest(folder):
        return None
    with suppress(OSError):
        os.utime(folder)
    return folder


def _matches_manifest(entry: Path) -> bool:
    """Return whether an entry has exactly the listed files, with their sizes and checksums."""
    try:
        listed = _read_json(entry / _MANIFEST_FILE)["files"]
        if {path.name for path in _list_data_files(entry)} != set(listed):
            return False
        return all(
            (entry / name).stat().st_size == size
            and checksum_file(entry / name) == expected_checksum
            for name, (size, expected_checksum) in dict(listed).items()
        )
    except (OSError, ValueError, LookupError, TypeError):
        return False


@contextmanager
def new_entry(key: str) -> Iterator[Path]:
    """Yield an empty folder to fill. It becomes the entry, unless another process was first."""
    with new_draft() as draft:
        folder = draft / "entry"
        folder.mkdir(0o700)
        yield folder
        for path in folder.iterdir():
            with path.open("rb+") as file:
                restrict_permissions(path, PRIVATE, folder)
                os.fsync(file.fileno())
        write_json(folder / _MANIFEST_FILE, _build_manifest(folder), PRIVATE)
        entry = cache_folder() / key
        if entry.exists() and not find_entry(key):
            with suppress(FileNotFoundError):
                entry.rename(draft / "damaged")  # so it is removed with the draft
        try:
            folder.rename(entry)
        except OSError:
            if not find_entry(key):
                raise


@contextmanager
def new_draft() -> Iterator[Path]:
    """Yield a temporary folder. If this process is killed, the next command removes it."""
    draft = _new_draft_path()
    # The lock comes first, so that no other process can find the folder unlocked.
    descriptor = os.open(_lock_path(draft), os.O_WRONLY | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "wb") as lock:
        with suppress(OSError):  # a file system with no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            draft.mkdir(0o700)
            yield draft
        finally:
            _remove_draft(draft)


@contextmanager
def hold_leases() -> Iterator[Lease]:
    """Yield a function that keeps the entry of a key from being dropped, until this block ends."""
    with ExitStack() as stack:
        stack.callback(remove_stale_entries)  # it runs last, when the leases have gone
        with open_cache_folder():
            draft = stack.enter_context(new_draft())
        yield lambda key: (draft / f"{_LEASE_PREFIX}{key}").touch(0o600)


def record_origin(key: str, states: list[FileState] | None) -> None:
    """Let the entry outlast its run, for as long as those files stay as they are."""
    if states is not None:
        write_json(cache_folder() / key / _ORIGIN_FILE, {"files": states}, PRIVATE)


def remove_stale_entries() -> None:
    """Remove what killed processes left, and each entry whose files are gone or have changed.

    An entry that was not made from files is stale as soon as no run uses it. Every command calls
    this, so it never fails, and does little more than look up each file's size and times.
    """
    with suppress(OSError, RuntimeError):  # the second is raised for a user with no home folder
        _remove_abandoned_drafts()
        _drop_unless_leased([entry for entry in _list_entries() if not _origin_is_unchanged(entry)])


def read_size_limit() -> int:
    """Return the most bytes that the entries may take, which an environment variable can set."""
    given = os.environ.get("NCE_LM_CACHE_SIZE") or DEFAULT_SIZE_LIMIT
    size = units.parse_size(given)
    if not size and given.strip() != "0":
        raise ConfigError(f"NCE_LM_CACHE_SIZE cannot be {given!r:.60}. Give a size, such as 10GB.")
    return size


class _EntryUsage(NamedTuple):
    """Its fields are in the order that sorts entries by how much they are worth keeping."""

    is_current: bool
    last_used_ns: int
    size: int
    folder: Path


def evict_entries(current_key: str, max_bytes: int) -> None:
    """Drop the least recently used entries until the rest fit, but never the current one.

    Also remove the shortcuts and receipts that name something that is gone, and make private any
    entry that was left open to others.
    """
    usages = []
    for entry in _list_entries():
        with suppress(OSError):
            size = sum(path.stat().st_size for path in entry.iterdir())
            is_current = entry.name == current_key
            usages.append(_EntryUsage(is_current, entry.stat().st_mtime_ns, size, entry))
            restrict_permissions(entry, PRIVATE, cache_folder())
    total_bytes = 0
    for usage in sorted(usages, reverse=True):
        total_bytes += usage.size
        if total_bytes > max_bytes and not usage.is_current:
            _drop_unless_leased([usage.folder])
    _remove_dead_links(f"{_KEY_GLOB}.json", "entry")
    _remove_dead_links(f"{RECEIPTS_FOLDER}/*", "path")


def _list_entries() -> list[Path]:
    """Return the entries' folders, even if they are damaged."""
    return [
        folder
        for folder in cache_folder().glob(_KEY_GLOB)
        if os.access(folder / IDS_FILE, os.F_OK) or "files" in _read_json(folder / _MANIFEST_FILE)
    ]


def _origin_is_unchanged(entry: Path) -> bool:
    """Return whether the files that the entry was made from are all still as they were."""
    try:
        states = _read_json(entry / _ORIGIN_FILE)["files"]
        return all(_read_file_state(state[0]) == tuple(state) for state in states)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _drop_unless_leased(entries: list[Path]) -> None:
    """Remove the entries that no run is using. This makes no file, so it works on a full disk."""
    for entry in entries:
        is_leased = any(cache_folder().glob(f"{_DRAFT_GLOB}/{_LEASE_PREFIX}{entry.name}"))
        if not is_leased:
            # As a draft with no lock, it is removed later if this process is killed meanwhile.
            draft = _new_draft_path()
            with suppress(OSError):
                entry.rename(draft)
            _remove_draft(draft)
    if entries:
        _remove_dead_links(f"{_KEY_GLOB}.json", "entry")


def _remove_dead_links(pattern: str, field: str) -> None:
    """Remove the JSON files of that pattern whose field names a path that is gone."""
    for path in cache_folder().glob(pattern):
        with suppress(OSError, LookupError, TypeError):
            target = cache_folder() / _read_json(path)[field]
            if not target.exists():
                path.unlink()


def _remove_abandoned_drafts() -> None:
    for draft in cache_folder().glob(_DRAFT_GLOB):
        with suppress(OSError):
            if draft.is_dir() and _is_abandoned(draft):
                _remove_draft(draft)


def _is_abandoned(draft: Path) -> bool:
    """Return whether a draft's process has died, which makes the system release its lock.

    On a file system with no locks, the draft's age has to tell.
    """
    try:
        with _lock_path(draft).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return True
    except BlockingIOError:
        return False
    except OSError:
        return time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS
    return True


def _build_manifest(folder: Path) -> dict[str, Any]:
    files = {
        path.name: [path.stat().st_size, checksum_file(path)] for path in _list_data_files(folder)
    }
    return {"format_version": FORMAT_VERSION, "files": files}


def _list_data_files(folder: Path) -> list[Path]:
    """Return the files of an entry that its manifest should list."""
    return [
        path
        for path in folder.iterdir()
        if path.name != _MANIFEST_FILE and not path.name.startswith(".")
    ]


def _read_json(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or an empty one if the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _new_draft_path() -> Path:
    return cache_folder() / f"draft-{os.urandom(8).hex()}"


def _lock_path(draft: Path) -> Path:
    return draft.with_suffix(".lock")


def _remove_draft(draft: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    with suppress(OSError):
        _lock_path(draft).unlink()

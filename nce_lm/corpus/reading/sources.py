"""Finds the files behind the paths that a user gives, and reads their bytes."""

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from nce_lm import units
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.progress import Progress

BUFFER_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Source:
    path: Path | None  # None is standard input
    size: int | None  # None unless it is a regular file
    copy: BinaryIO | None = None  # of what can be read only once, to be read in its place

    @property
    def length(self) -> int | None:
        """In bytes, where that is known."""
        return os.fstat(self.copy.fileno()).st_size if self.copy else self.size

    @property
    def name(self) -> str:
        return "standard input" if self.path is None else str(self.path)

    def blocks(self) -> Iterator[bytes]:
        """The bytes as they arrive: a pipe is not waited on to fill a buffer."""
        if self.copy:
            self.copy.seek(0)
            yield from iter(partial(self.copy.read, BUFFER_BYTES), b"")
            return
        try:
            with open(self.path or 0, "rb", buffering=0, closefd=self.path is not None) as file:
                while block := file.read(BUFFER_BYTES):
                    yield block
        except OSError as error:
            raise _unreadable(self.name, error) from None


def find_sources(paths: Iterable[str | Path]) -> list[Source]:
    """Expands folders and checks every file, so that a bad path fails before any long work."""
    sources: list[Source] = []
    for path in paths:
        if not path:
            raise ConfigError("a file name is empty. Is a shell variable unset?")
        if str(path) == "-":
            sources.append(_standard_input())
        elif found := list(_expand(Path(path), frozenset())):
            sources += found
        else:
            raise NceLmError(f"the folder {path} has no files to read (hidden ones are left out).")
    return sources


@contextmanager
def rereadable(source: Source, progress: Progress) -> Iterator[Source]:
    """A source that gives the same bytes twice. A pipe is copied to the temporary folder."""
    if source.path is None or source.size is None:
        with tempfile.TemporaryFile() as copy:
            with progress.task("Reading", source.size) as update:
                for block in source.blocks():
                    copy.write(block)
                    update(copy.tell(), units.size(copy.tell()))
            copy.flush()
            yield Source(source.path, source.size, copy)
        return
    before = source.path.stat()
    yield source
    after = source.path.stat()
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise NceLmError(
            f"{source.name} changed while it was being read, so the output is not to be trusted. "
            "Run the command again when the file is complete."
        )


def total_length(sources: Iterable[Source]) -> int | None:
    lengths = [source.length for source in sources]
    return None if None in lengths else sum(filter(None, lengths))


def refuse_rereading(sources: Iterable[Source]) -> None:
    pipes = [source for source in sources if source.size is None or source.path is None]
    for source in pipes:
        if pipes.count(source) > 1:
            raise ConfigError(f"{source.name} can be read only once. Save it to a file first.")


def _standard_input() -> Source:
    try:
        status = os.fstat(0)
    except OSError as error:
        raise _unreadable("standard input", error) from None
    return Source(None, status.st_size if stat.S_ISREG(status.st_mode) else None)


def _expand(path: Path, ancestors: frozenset[Path]) -> Iterator[Source]:
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            path.open("rb").close()
            yield Source(path, status.st_size)
        elif not stat.S_ISDIR(status.st_mode):
            yield Source(path, None)
        elif (folder := path.resolve()) not in ancestors:  # links can form a loop
            for child in sorted(path.iterdir(), key=os.fsencode):
                if not child.name.startswith("."):
                    yield from _expand(child, ancestors | {folder})
    except OSError as error:
        raise _unreadable(str(path), error) from None


def _unreadable(name: str, error: OSError) -> NceLmError:
    return NceLmError(f"cannot read {name}: {error.strerror}. Check the path and its permissions.")

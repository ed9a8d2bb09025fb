"""Sources of input: finds the files and pipes that a user names, and reads their bytes."""

import mmap
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import is_python_caller
from nce_lm.base.progress import progress_task
from nce_lm.base.workers import batched_by_size
from nce_lm.io.compression import (
    COMPRESSION_SUFFIXES,
    SIGNATURE_BYTES,
    decompress,
    detect_compression,
)
from nce_lm.io.folders import find_companions, list_entries
from nce_lm.io.permissions import InputOrigin
from nce_lm.io.snapshots import map_snapshot

PathLike = str | os.PathLike[str]

BUFFER_BYTES = 1 << 20  # The size of a block that is read or decompressed.

_HEAD_BYTES = 1 << 20  # A source's *head* is its start, up to this size, which shows its format.
_MAX_COMPRESSION_LAYERS = 3  # Files do get compressed twice, but an endless nest must not be read.
_STDIN = 0


@dataclass(frozen=True, slots=True)
class Source:
    """One input: a file, a pipe or device, standard input, or a Python program's sentences."""

    name: str  # What messages call it.
    path: Path | None = None  # It is None for standard input and for sentences.
    size: int | None = None  # In bytes, if it is a regular file, as standard input may also be.
    copy: BinaryIO | None = None  # A temporary copy that is read instead. See `make_rereadable`.
    sentences: Iterator[bytes] | None = None  # Lines of UTF-8 text, whatever they look like.

    @property
    def is_file(self) -> bool:
        """Whether it is a regular file with a path. Any other source can be read only once."""
        return self.path is not None and self.size is not None

    @property
    def origin(self) -> InputOrigin:
        """The file whose permissions limit those of an output that is made from this source."""
        if self.path:
            return self.path
        return None if self.size is None else _STDIN

    @property
    def compression_suffix(self) -> str | None:
        """The suffix that suits the file's contents, such as ".gz", or None if not compressed."""
        assert self.path
        with _explain_read_errors(self.name), self.path.open("rb") as file:
            compression = detect_compression(file.read(SIGNATURE_BYTES))
        return COMPRESSION_SUFFIXES[compression] if compression else None

    def blocks(self) -> Iterator[bytes]:
        """Yield the stored bytes as they arrive, without waiting for a pipe to fill a buffer."""
        if self.copy:
            self.copy.seek(0)
            yield from iter(partial(self.copy.read, BUFFER_BYTES), b"")
            return
        with _explain_read_errors(self.name):
            if self.sentences:
                yield from _join_small_blocks(self.sentences)
                return
            is_stdin = self.path is None
            with open(self.path or _STDIN, "rb", buffering=0, closefd=not is_stdin) as file:
                yield from iter(partial(file.read, BUFFER_BYTES), b"")


def find_sources(paths: Iterable[PathLike]) -> list[Source]:
    """Return the sources that the paths name. A folder gives its files, and "-" standard input.

    Every file is opened once, so that a bad path fails before any long work.
    """
    sources: list[Source] = []
    for path in paths:
        sources += _find_sources_at(os.fspath(path))
    refuse_rereading(sources)
    return sources


def refuse_rereading(sources: Iterable[Source]) -> None:
    """Raise ConfigError if a source that can be read only once is listed twice."""
    pipes = [source for source in sources if not source.is_file]
    for source in pipes:
        if pipes.count(source) > 1:
            raise ConfigError(f"{source.name} can be read only once. Save it to a file first.")


def describe_sources(sources: Sequence[Source]) -> str:
    """Return a name for the sources in a message, such as "a.txt and 2 more"."""
    return _first_and_count(sources[0].name, len(sources))


def total_size(sources: Iterable[Source]) -> int | None:
    """Return the number of bytes that the sources store, or None if any has no known size."""
    total = 0
    for source in sources:
        size = os.fstat(source.copy.fileno()).st_size if source.copy else source.size
        if size is None:
            return None
        total += size
    return total


@contextmanager
def make_rereadable(source: Source) -> Iterator[Source]:
    """Yield a source that gives the same bytes each time that it is read.

    A pipe is copied to the temporary folder. A file is used as it is, and NceLmError is raised
    afterwards if it has changed meanwhile.
    """
    if source.path is None or source.size is None:
        with tempfile.TemporaryFile() as copy:
            with progress_task("Reading", source.size) as update_progress:
                for block in source.blocks():
                    copy.write(block)
                    update_progress(copy.tell(), units.format_size(copy.tell()))
            copy.flush()
            yield replace(source, copy=copy)
        return
    before = source.path.stat()
    yield source
    after = source.path.stat()
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise changed_source_error(source)


def changed_source_error(source: Source) -> NceLmError:
    """Return the error for a source that was not the same throughout a command."""
    return NceLmError(
        f"{source.name} changed while it was being read, so the output is not to be trusted. "
        "Run the command again when the file is complete."
    )


def decompress_source(source: Source, blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Undo any compression of a source's blocks. Return the data's head, and all of its blocks.

    The blocks that are returned include the head.
    """
    head, blocks = _peek(source, blocks)
    for _ in range(_MAX_COMPRESSION_LAYERS):
        compression = detect_compression(head)
        if compression is None:
            break
        blocks = decompress(blocks, compression, source.name, BUFFER_BYTES)
        if source.size is not None:  # A pipe's blocks cannot wait: its writer may want an answer.
            blocks = _join_small_blocks(blocks)
        head, blocks = _peek(source, blocks)
    return head, blocks


def map_contents(source: Source, blocks: Iterator[bytes]) -> mmap.mmap:
    """Return a model file's contents as memory that no later change to the file affects.

    That is a snapshot of the file or, if it is compressed or a pipe, a copy of its decompressed
    `blocks`.
    """
    if source.path and source.is_file and not source.compression_suffix:
        try:
            return map_snapshot(source.path)
        except ValueError:  # It has been emptied since its first bytes were read.
            raise changed_source_error(source) from None
    with tempfile.TemporaryFile() as file:
        file.writelines(blocks)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _find_sources_at(path: str) -> list[Source]:
    """Return the sources that one path names, of which there must be at least one."""
    if not path:
        hint = "" if is_python_caller() else " Is a shell variable unset?"
        raise ConfigError(f"a file name is empty.{hint}")
    if path == "-":
        return [_standard_input()]
    sources = list(_walk(Path(path), ancestors=frozenset()))
    if not sources:
        raise NceLmError(
            f"the folder {path} has no files to read (hidden ones and runs are left out)."
        )
    return _without_companions(sources, Path(path))


def _standard_input() -> Source:
    name = "standard input"
    with _explain_read_errors(name):
        status = os.fstat(_STDIN)
    return Source(name, size=status.st_size if stat.S_ISREG(status.st_mode) else None)


def _walk(path: Path, ancestors: frozenset[Path]) -> Iterator[Source]:
    """Yield the source at a path, or all those under a folder.

    `ancestors` are the resolved folders that are being walked, to which a link could lead back.
    """
    with _explain_read_errors(str(path)):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            path.open("rb").close()  # This fails now if the file cannot be read.
            yield Source(str(path), path, status.st_size)
        elif stat.S_ISDIR(status.st_mode):
            folder = path.resolve()
            if folder not in ancestors:
                for entry in list_entries(path):
                    yield from _walk(entry, ancestors | {folder})
        else:  # It is a pipe or a device.
            yield Source(str(path), path)


def _without_companions(sources: list[Source], folder: Path) -> list[Source]:
    """Leave out a folder's files that only accompany its data, such as a README, and say so."""
    by_relative_path = {Path(source.name).relative_to(folder): source for source in sources}
    companions = find_companions(list(by_relative_path))
    if companions:
        names = _first_and_count(str(companions[0]), len(companions))
        log.info(f"In {folder}, leaving out {names} (not data)")
    for path in companions:
        del by_relative_path[path]
    return list(by_relative_path.values())


def _first_and_count(first_name: str, count: int) -> str:
    return f"{first_name} and {count - 1:,} more" if count > 1 else first_name


def _peek(source: Source, blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the head of the data, and an iterator that gives all the blocks from the start again.

    A pipe is waited on for one line only, and compressed data only until its signature is seen.
    """
    is_pipe = source.size is None
    head = bytearray()
    for block in blocks:
        head += block
        if len(head) >= _HEAD_BYTES or detect_compression(head) or (is_pipe and b"\n" in block):
            break
    return bytes(head[:_HEAD_BYTES]), chain([bytes(head)], blocks)


def _join_small_blocks(blocks: Iterator[bytes]) -> Iterator[bytes]:
    return map(b"".join, batched_by_size(blocks, len, BUFFER_BYTES))


@contextmanager
def _explain_read_errors(source_name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NceLmError(
            f"cannot read {source_name}: {error.strerror}. Check the path and its permissions."
        ) from None

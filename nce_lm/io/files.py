"""Finds the files that a user names, and opens them: unpacked, and with their encoding known."""

import bz2
import codecs
import lzma
import mmap
import os
import re
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.progress import task
from nce_lm.base.system import cache_folder, zstd
from nce_lm.base.workers import batched_by_size, cached_property
from nce_lm.config.schema import InputConfig
from nce_lm.io.lookalikes import PARQUET_START, refuse_non_text, refuse_other_formats
from nce_lm.io.outputs import Input
from nce_lm.io.snapshots import map_snapshot

PathLike = str | os.PathLike[str]

BUFFER_BYTES = 1 << 20

_HEAD_BYTES = 1 << 20
_MAX_PACKINGS = 3
_PACKED_BYTES = 1 << 14  # are unpacked at a time, so that the count of them is a true share
_PADDING = b"\0\x1a \t\r\n"  # which tapes, editors and `echo` leave after a compressed stream
_KEEP_INVALID = "nce-lm-invalid"
_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # the second is pzstd's opening frame
}
_COMPANION = re.compile(
    r"(?:^|/)(?:(?P<folder>_[^/]*/)|(?P<facts>dataset_infos?\.json$)|(?:README|LICEN[CS]E|_SUCCESS)"
    r"(?:\.\w+)?$|(?P<own>_))"
).search
_RECORDS = re.compile(r"(?i)\.(parquet|jsonl?|ndjson|[ct]sv)\b|^part-\d").search
_ENDINGS = {"gzip": ".gz", "bzip2": ".bz2", "xz": ".xz", "zstd": ".zst"}

# Bytes that cannot be decoded come out as invalid UTF-8, so that `--errors` is applied in one
# place, where line numbers are known. "surrogateescape" itself fails on UTF-16.
codecs.register_error(_KEEP_INVALID, lambda e: ("\udcff" * (e.end - e.start), e.end))


@dataclass(frozen=True, slots=True)
class Source:
    name: str
    path: Path | None = None
    size: int | None = None  # of a regular file
    copy: BinaryIO | None = None  # of what can be read only once, to be read in its place
    sentences: Iterator[bytes] | None = None  # a program's own: UTF-8 text, whatever it looks like

    @property
    def is_file(self) -> bool:
        """Anything else can be read only once."""
        return self.path is not None and self.size is not None

    @property
    def origin(self) -> Input:
        return self.path or (None if self.size is None else 0)

    @property
    def packing(self) -> str | None:
        """A file's compression, as the ending that such a file's name should have."""
        assert self.path
        with _reading(self.name), self.path.open("rb") as file:
            return _ENDINGS.get(_packing_of(file.read(16)))

    def blocks(self) -> Iterator[bytes]:
        """The bytes as they arrive: a pipe is not waited on to fill a buffer."""
        if self.copy:
            self.copy.seek(0)
            yield from iter(partial(self.copy.read, BUFFER_BYTES), b"")
            return
        with _reading(self.name):
            if self.sentences:
                yield from map(b"".join, batched_by_size(self.sentences, len, BUFFER_BYTES))
                return
            with open(self.path or 0, "rb", buffering=0, closefd=self.path is not None) as file:
                yield from iter(partial(file.read, BUFFER_BYTES), b"")


@dataclass(frozen=True)
class Layout:
    """How a source spells its text."""

    encoding: str
    mark: bytes = b""  # its byte-order mark, if it cannot be read without one
    ends_with_cr: bool = False
    head: str = ""  # how it begins, with LF line ends

    @cached_property
    def line_ends(self) -> tuple[bytes, ...]:
        return tuple(end.encode(self.encoding) for end in ("\r\n" if self.ends_with_cr else "\n"))

    def to_utf8(self, line: bytes) -> bytes:
        """One line, without its end."""
        if line.endswith(self.line_ends):
            line = line[: -len(self.line_ends[0])]
        if self.encoding == "utf-8":
            return line
        return line.decode(self.encoding, _KEEP_INVALID).encode(errors="surrogateescape")

    def blocks_to_utf8(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """With LF line ends."""
        if self.encoding != "utf-8":
            texts = codecs.iterdecode(blocks, self.encoding, _KEEP_INVALID)
            blocks = (text.encode(errors="surrogateescape") for text in texts)
        return (block.replace(b"\r", b"\n") for block in blocks) if self.ends_with_cr else blocks

    def from_utf8(self, data: bytes) -> bytes:
        """Back in a legacy encoding, so that it matches the user's other files."""
        if self.encoding.startswith("utf-"):
            return data
        return data.decode(errors="replace").encode(self.encoding, "replace")


PARQUET = Layout("utf-8")


def find_sources(paths: Iterable[PathLike]) -> list[Source]:
    """Expands folders and checks every file, so that a bad path fails before any long work."""
    sources: list[Source] = []
    for path in (os.fspath(path) for path in paths):
        if not path:
            raise ConfigError("a file name is empty. Is a shell variable unset?")
        if path == "-":
            with _reading(name := "standard input"):
                status = os.fstat(0)
            sources.append(
                Source(name, size=status.st_size if stat.S_ISREG(status.st_mode) else None)
            )
        elif found := _without_companions([*_expand(Path(path), frozenset())], Path(path)):
            sources += found
        else:
            raise NceLmError(
                f"the folder {path} has no files to read (hidden ones and runs are left out)."
            )
    refuse_rereading(sources)
    return sources


def refuse_rereading(sources: Iterable[Source]) -> None:
    pipes = [source for source in sources if not source.is_file]
    for source in pipes:
        if pipes.count(source) > 1:
            raise ConfigError(f"{source.name} can be read only once. Save it to a file first.")


def name_of(sources: Sequence[Source]) -> str:
    return sources[0].name + (f" and {len(sources) - 1:,} more" if len(sources) > 1 else "")


def total_size(sources: Iterable[Source]) -> int | None:
    sizes = [os.fstat(x.copy.fileno()).st_size if x.copy else x.size for x in sources]
    return None if None in sizes else sum(filter(None, sizes))


@contextmanager
def rereadable(source: Source) -> Iterator[Source]:
    """A source that gives the same bytes twice. A pipe is copied to the temporary folder."""
    if source.path is None or source.size is None:
        with tempfile.TemporaryFile() as copy:
            with task("Reading", source.size) as update:
                for block in source.blocks():
                    copy.write(block)
                    update(copy.tell(), units.size(copy.tell()))
            copy.flush()
            yield replace(source, copy=copy)
        return
    before = source.path.stat()
    yield source
    after = source.path.stat()
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise changed_while_read(source)


def changed_while_read(source: Source) -> NceLmError:
    return NceLmError(
        f"{source.name} changed while it was being read, so the output is not to be trusted. "
        "Run the command again when the file is complete."
    )


def open_text(
    source: Source,
    config: InputConfig,
    count: Callable[[int], object] = bool,
    takes_tables: bool = False,
) -> tuple[Layout, Iterator[bytes]]:
    """The source's blocks, unpacked but not decoded. Refuses what is not text. `count` is given
    the size of each block as it is stored. If it `takes_tables`, the layout may be PARQUET.
    """

    def counted() -> Iterator[bytes]:
        size = 0
        for block in source.blocks():
            size = size or (
                _PACKED_BYTES if source.size and _packing_of(block) else len(block) + BUFFER_BYTES
            )
            for start in range(0, len(block), size):
                count(len(piece := block[start : start + size]))
                yield piece

    if source.sentences:
        return Layout("utf-8"), counted()
    head, blocks = unpack(source, counted())
    if takes_tables and not config.plain and re.match(PARQUET_START, head):
        return PARQUET, blocks
    if not config.plain:
        refuse_other_formats(head, source.name)
    if not head:
        return Layout("utf-8"), blocks
    mark = next((mark for mark in _MARKS if head.startswith(mark)), b"")
    encoding = _MARKS.get(mark, config.encoding).removesuffix("-sig")
    if not encoding.startswith(("utf-16", "utf-32")):
        refuse_non_text(head[:65536], source.name)
    elif not encoding.endswith(("-le", "-be")):
        raise NceLmError(
            f"{source.name} has no byte-order mark. Use --encoding {encoding}-le or {encoding}-be."
        )
    text = head.decode(encoding, "replace")
    ends_with_cr = source.size is not None and "\r" in text and "\n" not in text
    text = text[:65536].replace("\r", "\n") if ends_with_cr else text[:65536]
    return Layout(encoding, b"" if encoding == "utf-8" else mark, ends_with_cr, text), blocks


def unpack(source: Source, blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The start of the data, and all of its blocks, with any compression undone."""
    head, blocks = _peek(blocks, source)
    for _ in range(_MAX_PACKINGS):
        if kind := _packing_of(head):
            blocks = _decompress(blocks, kind, source.name)
            if source.size is not None:  # a pipe's writer may be waiting for an answer
                blocks = map(b"".join, batched_by_size(blocks, len, BUFFER_BYTES))
            head, blocks = _peek(blocks, source)
    return head, blocks


def mapped(source: Source, blocks: Iterator[bytes]) -> mmap.mmap:
    """Return a model file's contents as memory that no later change to the file affects.

    That is a snapshot of the file or, if it is compressed or a pipe, a copy of its `blocks`.
    """
    if source.path and source.is_file and not source.packing:
        try:
            return map_snapshot(source.path)
        except ValueError:  # It has been emptied since its first bytes were read.
            raise changed_while_read(source) from None
    with tempfile.TemporaryFile() as file:
        file.writelines(blocks)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _packing_of(head: bytes | bytearray) -> str:
    return next((kind for kind, pattern in _SIGNATURES.items() if re.match(pattern, head)), "")


def _expand(path: Path, ancestors: frozenset[Path]) -> Iterator[Source]:
    with _reading(str(path)):
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            path.open("rb").close()
            yield Source(str(path), path, status.st_size)
        elif not stat.S_ISDIR(status.st_mode):
            yield Source(str(path), path)
        elif (folder := path.resolve()) not in ancestors:  # links can form a loop
            for child in sorted(path.iterdir(), key=os.fsencode):
                if not (child.name.startswith(".") or _is_ours(child)):
                    yield from _expand(child, ancestors | {folder})


def _without_companions(sources: list[Source], folder: Path) -> list[Source]:
    """Those that pyarrow and `datasets` pass over, such as _SUCCESS and a dataset's card. Any that
    is of a kind with the other files may be data, and stays.
    """
    names = {x: Path(x.name).relative_to(folder) for x in sources}
    data = [name for name in names.values() if not _COMPANION(name.as_posix())]
    kinds = {ending for name in data for ending in name.suffixes}
    are_records = all(_RECORDS(name.name) for name in data)

    def is_companion(name: Path) -> bool:
        if not (data and (found := _COMPANION(name.as_posix()))):
            return False
        if found["folder"] or found["facts"]:
            return are_records
        return kinds.isdisjoint(name.suffixes) and (are_records or not found["own"])

    if left_out := [str(x) for x in names.values() if is_companion(x)]:
        more = f" and {len(left_out) - 1:,} more" * (len(left_out) > 1)
        log.info(f"In {folder}, leaving out {left_out[0]}{more}, as no part of the data")
    return [source for source, name in names.items() if not is_companion(name)]


def _is_ours(folder: Path) -> bool:
    """A run or the cache, which may lie among the files that they are made from."""
    if folder.is_dir() and folder.resolve() == cache_folder().resolve():
        return True
    with suppress(OSError), (folder / "run.json").open("rb") as manifest:
        return b'"format_version"' in manifest.read(4096)
    return False


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NceLmError(
            f"cannot read {name}: {error.strerror}. Check the path and its permissions."
        ) from None


def _peek(blocks: Iterator[bytes], source: Source) -> tuple[bytes, Iterator[bytes]]:
    """The first megabyte, and all the blocks again. A pipe is waited on for one line only, and
    compressed data for no more than shows it to be so.
    """
    head = bytearray()
    for block in blocks:
        head += block
        is_enough = len(head) >= _HEAD_BYTES or _packing_of(head)
        if is_enough or (source.size is None and b"\n" in block):
            break
    return bytes(head[:_HEAD_BYTES]), chain([bytes(head)], blocks)


def _decompress(blocks: Iterator[bytes], kind: str, name: str) -> Iterator[bytes]:
    """Unpacks one stream or several joined ones, a bounded block at a time.

    `bz2.open`, `lzma.open` and xopen all stop in silence at a damaged second stream.
    """
    advice = "Download or compress it again."
    stream = None
    for data in blocks:
        while data or (stream and not stream.needs_input):
            if stream is None:
                if not (data := data.lstrip(_PADDING)):
                    break
                stream = _decompressor(kind)
            try:
                unpacked = stream.decompress(data, BUFFER_BYTES)
            except Exception as error:  # each library has a class of its own
                raise NceLmError(
                    f"{name} is incomplete or damaged {kind} data ({error}). {advice}"
                ) from None
            if unpacked:
                yield unpacked
            data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    if stream:
        raise NceLmError(f"{name} is incomplete: its {kind} data is truncated. {advice}")


def _decompressor(kind: str) -> Any:
    if kind != "zstd":
        return {"gzip": _Gzip, "bzip2": bz2.BZ2Decompressor, "xz": lzma.LZMADecompressor}[kind]()
    # Large dumps are often made with `zstd --long=31`.
    return zstd().ZstdDecompressor(options={zstd().DecompressionParameter.window_log_max: 31})


class _Gzip:
    """zlib's decompressor, with the interface of the others."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(wbits=31)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        unpacked = self._stream.decompress(self._stream.unconsumed_tail + data, max_length)
        self.needs_input = len(unpacked) < max_length
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        return unpacked

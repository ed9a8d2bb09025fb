"""Files of tensors: safetensors, with a checksum.

Besides its arrays, a file has *facts*: small JSON values in its header, such as the format's
version, the id of its run and the training step.

The files are written and read here, because the safetensors library would hold a copy of each
tensor in memory, and would map a file that may change.
"""

import json
import os
import zlib
from contextlib import suppress
from mmap import ACCESS_COPY, mmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array
from nce_lm.base.checksums import checksum_bytes
from nce_lm.io.snapshots import map_snapshot
from nce_lm.storage import migrations

Arrays = dict[str, Array]

# The cause that is given for tensors whose shapes do not fit the model.
MISMATCH = "it does not match config.yaml and vocabulary.tsv"

_CACHE_LINE_BYTES = 64
_LENGTH_BYTES = 8  # A file starts with the length of its header.
_MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
_MAX_TEXT_BYTES = 1 << 30  # A forged file must not be able to fill the memory.
_METADATA = "__metadata__"
_WRONG_LENGTH = "it is cut short, or has changed since it was saved"


class Tensors(NamedTuple):
    """The contents of a file of tensors."""

    arrays: Arrays
    facts: dict[str, Any]  # JSON values, which the header stores.


class _Header(NamedTuple):
    """What a file says of itself before its data."""

    facts: dict[str, Any]
    entries: dict[str, dict[str, Any]]  # Each tensor's dtype, shape and data_offsets.
    data_start: int


def write_tensors(path: Path, tensors: Tensors) -> None:
    """Write a file of tensors, adding the format's version and a checksum to its facts."""
    facts = {"format_version": migrations.FORMAT_VERSION, **tensors.facts}
    facts["checksum"] = _checksum(tensors.arrays, facts)
    arrays = dict(sorted(tensors.arrays.items(), key=lambda item: _alignment_order(item[1])))
    with path.open("wb") as file:
        file.write(_encode_header(arrays, facts))
        file.writelines(map(_raw_bytes, arrays.values()))


def estimate_file_size(tensors: Tensors) -> int:
    """Return the size of the file that `write_tensors` would write, less a few hundred bytes."""
    header = _encode_header(tensors.arrays, tensors.facts)
    return len(header) + sum(array.nbytes for array in tensors.arrays.values())


def with_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays with `prefix/` before each name, so that they can nest among others."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def arrays_under(prefix: str, arrays: Arrays) -> Arrays:
    """Return the arrays whose names start with `prefix/`, without that start."""
    start = f"{prefix}/"
    return {
        name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)
    }


def decompress_text(compressed: bytes | memoryview, name: str) -> bytes:
    """Return the text file that a tensor holds, compressed by zlib. Damage raises ValueError."""
    decompressor = zlib.decompressobj()
    with suppress(zlib.error):
        data = decompressor.decompress(compressed, _MAX_TEXT_BYTES)
        if decompressor.eof:
            return data
    raise ValueError(f"its {name} cannot be unpacked")


def read_facts(path: Path) -> dict[str, Any]:
    """Return a file's facts, having checked its layout. Damage raises ValueError."""
    with path.open("rb") as file:
        header = _read_header(file, path)
        _check_layout(header, os.fstat(file.fileno()).st_size)
    return header.facts


def read_unchecked_bytes(path: Path, name: str) -> bytes:
    """Return the bytes of one tensor, without reading or checking the rest of the file."""
    with path.open("rb") as file:
        header = _read_header(file, path)
        _check_layout(header, os.fstat(file.fileno()).st_size)
        start, end = header.entries[name]["data_offsets"]
        file.seek(header.data_start + start)
        return file.read(end - start)


def read_tensors(path: Path) -> Tensors:
    """Return a file's tensors and facts, checked. Damage raises ValueError.

    The arrays lie in a snapshot of the file, so processes share their memory, and they stay as
    they are whatever happens to the file.
    """
    snapshot = map_snapshot(path, ACCESS_COPY)  # torch wants arrays that it could write to.
    header = _read_header(snapshot, path)
    _check_layout(header, len(snapshot))
    data = np.frombuffer(snapshot, np.uint8)[header.data_start :]
    arrays = {}
    for name, entry in header.entries.items():
        start, end = entry["data_offsets"]
        arrays[name] = data[start:end].view(_numpy_dtype(entry["dtype"])).reshape(entry["shape"])
    facts = header.facts
    expected = facts.pop("checksum", None)
    if migrations.has_whole_checksums(facts["format_version"]):
        is_intact = expected == _checksum(arrays, facts)
    else:
        is_intact = expected in (None, migrations.sampled_crc_of_tensors(_bytes_by_name(arrays)))
    if not is_intact:
        raise ValueError("it has changed since it was saved")
    return Tensors(arrays, facts)


def _read_header(file: BinaryIO | mmap, path: Path) -> _Header:
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if not 0 < length <= _MAX_HEADER_BYTES:
        raise ValueError("it does not start with a header")
    text = file.read(length)
    if len(text) < length:
        raise ValueError(_WRONG_LENGTH)
    entries = json.loads(text.decode())
    facts = {key: json.loads(value) for key, value in entries.pop(_METADATA).items()}
    migrations.refuse_newer_format(facts["format_version"], path)
    return _Header(facts, entries, _LENGTH_BYTES + length)


def _check_layout(header: _Header, file_size: int) -> None:
    """Raise ValueError unless the tensors fill the rest of the file, with no gap or overlap."""
    position = 0
    for start, end in sorted(entry["data_offsets"] for entry in header.entries.values()):
        if start != position or end < start:
            raise ValueError("its tensors overlap, or have gaps between them")
        position = end
    if header.data_start + position != file_size:
        raise ValueError(_WRONG_LENGTH)


def _alignment_order(array: Array) -> tuple[bool, int]:
    """Return a key for sorting arrays so that each is aligned in a file that has no padding.

    Arrays that fill whole cache lines come first, so each starts on one. The others follow, with
    the widest items first.
    """
    has_partial_cache_line = array.nbytes % _CACHE_LINE_BYTES > 0
    return has_partial_cache_line, -array.itemsize


def _encode_header(arrays: Arrays, facts: dict[str, Any]) -> bytes:
    """Return all that comes before the data, padded so that the data starts on a cache line."""
    metadata = {key: json.dumps(value) for key, value in facts.items()}
    header: dict[str, Any] = {_METADATA: metadata}
    start = 0
    for name, array in arrays.items():
        end = start + array.nbytes
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
        start = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _CACHE_LINE_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _numpy_dtype(safetensors_dtype: str) -> str:
    """Translate a type such as "F32", which counts bits, into "f4", which counts bytes."""
    kind = safetensors_dtype[0].lower()
    bits = int(safetensors_dtype[1:])
    return f"{kind}{bits // 8}"


def _raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _bytes_by_name(arrays: Arrays) -> list[memoryview]:
    return [_raw_bytes(arrays[name]) for name in sorted(arrays)]


def _checksum(arrays: Arrays, facts: dict[str, Any]) -> str:
    """Return a checksum of the facts and of every array's name, type, shape and contents."""
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    description = json.dumps([facts, layout], sort_keys=True).encode()
    return checksum_bytes([description, *_bytes_by_name(arrays)])

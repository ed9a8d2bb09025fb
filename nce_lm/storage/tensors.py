"""Files of tensors: safetensors, with a format version, other facts and a checksum of them all.

They are written and read here, because the safetensors library would hold a copy of each tensor in
memory, and would map a file that may change.
"""

import json
import os
import zlib
from mmap import ACCESS_COPY, mmap
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array
from nce_lm.base.system import checksum_of, sampled_parts
from nce_lm.io.snapshots import map_snapshot
from nce_lm.storage.migrations import FORMAT_VERSION, refuse_newer_format

Arrays = dict[str, Array]

MISMATCH = "it does not match config.yaml and vocabulary.tsv"

_LINE = 64  # bytes in a cache line
_LENGTH_BYTES = 8  # A file starts with the length of its header.
_MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
_METADATA = "__metadata__"
_WRONG_LENGTH = "it is cut short, or has changed since it was saved"


class Tensors(NamedTuple):
    arrays: Arrays
    facts: dict[str, Any]  # any JSON values


class _Header(NamedTuple):
    """What a file says of itself before its data."""

    facts: dict[str, Any]
    entries: dict[str, dict[str, Any]]  # each tensor's dtype, shape and data_offsets
    data_start: int


def write_tensors(path: Path, tensors: Tensors) -> None:
    facts = {"format_version": FORMAT_VERSION, **tensors.facts}
    facts["checksum"] = _checksum(tensors.arrays, facts)
    # In this order each is aligned, and tables of whole cache lines start on one.
    arrays = sorted(tensors.arrays.items(), key=lambda x: (x[1].nbytes % _LINE > 0, -x[1].itemsize))
    with path.open("wb") as file:
        file.write(_header(dict(arrays), facts))
        file.writelines(_bytes_of(array) for _, array in arrays)


def size_of(tensors: Tensors) -> int:
    """Of their file, but for a few hundred bytes."""
    return len(_header(*tensors)) + sum(array.nbytes for array in tensors.arrays.values())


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
    facts, arrays = header.facts, {}
    for name, entry in header.entries.items():
        start, end = entry["data_offsets"]
        kind, bits = entry["dtype"][0].lower(), int(entry["dtype"][1:])
        arrays[name] = data[start:end].view(f"{kind}{bits // 8}").reshape(entry["shape"])
    expected = facts.pop("checksum", None)
    if facts["format_version"] >= 5:
        is_whole = expected == _checksum(arrays, facts)
    else:
        is_whole = expected in (None, _sampled_crc(arrays))
    if not is_whole:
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
    refuse_newer_format(facts["format_version"], path)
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


def _header(arrays: Arrays, facts: dict[str, Any]) -> bytes:
    header: dict[str, Any] = {_METADATA: {key: json.dumps(x) for key, x in facts.items()}}
    end = 0
    for name, array in arrays.items():
        dtype = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = end, (end := end + array.nbytes)
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _LINE)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _checksum(arrays: Arrays, facts: dict[str, Any]) -> str:
    layout = {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
    description = json.dumps([facts, layout], sort_keys=True).encode()
    return checksum_of([description, *(_bytes_of(arrays[name]) for name in sorted(arrays))])


def _sampled_crc(arrays: Arrays) -> int:
    crc = 0
    for data in (_bytes_of(arrays[name]) for name in sorted(arrays)):
        for part in sampled_parts(len(data)):
            crc = zlib.crc32(data[part], crc)
    return crc

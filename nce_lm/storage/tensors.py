"""Files of tensors: safetensors, with a format version, other facts and a checksum of them all.

They are written and mapped here, since the library would hold a copy of each in memory.
"""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from nce_lm.arrays import Array
from nce_lm.storage.upgrade import FORMAT_VERSION, refuse_newer_format
from nce_lm.system import checksum_of, sampled_parts

Arrays = dict[str, Array]

MISMATCH = "it does not match config.yaml and vocabulary.tsv"

_LINE = 64  # bytes in a cache line


class Tensors(NamedTuple):
    arrays: Arrays
    facts: dict[str, Any]  # any JSON values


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
    """This also checks the file's layout. Damage raises ValueError."""
    try:
        with safe_open(path, "np") as file:
            facts = {key: json.loads(text) for key, text in (file.metadata() or {}).items()}
    except SafetensorError as error:
        raise ValueError(error) from None
    refuse_newer_format(facts["format_version"], path)
    return facts


def read_tensors(path: Path) -> Tensors:
    """Mapped, so that several processes share their memory, and checked."""
    facts, arrays = read_facts(path), {}
    data = np.asarray(np.memmap(path, np.uint8, "c"))
    start = 8 + int.from_bytes(data[:8].data, "little")
    for name, x in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            dtype = f"{x['dtype'][0].lower()}{int(x['dtype'][1:]) // 8}"
            arrays[name] = data[start:][slice(*x["data_offsets"])].view(dtype).reshape(x["shape"])
    expected = facts.pop("checksum", None)
    if facts["format_version"] >= 5:
        is_whole = expected == _checksum(arrays, facts)
    else:
        is_whole = expected in (None, _sampled_crc(arrays))
    if not is_whole:
        raise ValueError("it has changed since it was saved")
    return Tensors(arrays, facts)


def _header(arrays: Arrays, facts: dict[str, Any]) -> bytes:
    header: dict[str, Any] = {"__metadata__": {key: json.dumps(x) for key, x in facts.items()}}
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

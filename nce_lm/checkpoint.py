"""Files of tensors: safetensors, with a format version, a checksum and other facts."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from nce_lm.system import checked_parts
from nce_lm.upgrade import FORMAT_VERSION, refuse_newer_format

Arrays = dict[str, NDArray[Any]]

_DTYPES = {"I64": np.int64, "I32": np.int32}


class Tensors(NamedTuple):
    arrays: Arrays
    facts: dict[str, Any]  # any JSON values


def write_tensors(path: Path, tensors: Tensors, mode: int) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.arrays.items()}
    facts = {"format_version": FORMAT_VERSION, "checksum": _checksum(arrays), **tensors.facts}
    try:
        save_file(arrays, path, {key: json.dumps(value) for key, value in facts.items()})
    except SafetensorError as error:
        raise OSError(error) from None
    path.chmod(mode)  # the library ignores the umask


def read_facts(path: Path) -> dict[str, Any]:
    """This also checks the file's layout. Damage raises ValueError."""
    try:
        with safe_open(path, "np") as file:
            facts = {key: json.loads(text) for key, text in (file.metadata() or {}).items()}
    except SafetensorError as error:
        raise ValueError(error) from None
    refuse_newer_format(facts["format_version"], path)
    return facts


def read_tensors(path: Path, *, mapped: bool = False) -> Tensors:
    """Mapped arrays are ready at once, and several processes share their memory."""
    facts = read_facts(path)
    arrays = _mapped(path) if mapped else load_file(path)
    if "checksum" in facts and facts["checksum"] != _checksum(arrays):
        raise ValueError("its weights have changed since they were saved")
    return Tensors(arrays, facts)


def _mapped(path: Path) -> Arrays:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first = file.tell()
        return {
            name: np.memmap(
                file, _DTYPES[x["dtype"]], "c", first + x["data_offsets"][0], *x["shape"]
            )
            for name, x in header.items()
            if name != "__metadata__"
        }


def _checksum(arrays: Arrays) -> int:
    crc = 0
    for name in sorted(arrays):
        data = arrays[name].reshape(-1).view(np.uint8)
        for part in checked_parts(len(data)):
            crc = zlib.crc32(data[part].data, crc)
    return crc

"""Weights, and the state that training needs to go on from them, as safetensors.

A checkpoint is several files, and is written so that a kill at any moment leaves a whole one: the
state goes first, under its step's number, and the weights name that step.
"""

import json
import os
import shutil
import stat
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from nce_lm.files import atomic, checked_parts
from nce_lm.runs.folder import FORMAT_VERSION, RunFolder, refuse_newer_format

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Stored:
    """One file. Its facts are any JSON values."""

    arrays: Arrays
    facts: dict[str, Any]


def save_checkpoint(run: RunFolder, weights: Stored, state: Stored, is_best: bool) -> None:
    kept = run.state(weights.facts["step"])
    with run.writing("a checkpoint"):
        with atomic(kept) as draft:
            write_stored(state, draft, run)
        try:
            with atomic(run.last) as draft:
                write_stored(weights, draft, run)
                if is_best:
                    with atomic(run.best) as link:
                        _link_or_copy(draft, link)
        except OSError:
            if run.last.exists() or not run.best.exists():
                kept.unlink()
            raise
        remove_states(run, but=kept)


def load_checkpoint(run: RunFolder) -> tuple[Stored, Stored]:
    """The latest weights, and their state."""
    # The very first checkpoint may have got no further than `best`.
    weights = read_stored(run, run.last if run.last.exists() else run.best)
    with run.reading(run.last):
        state = run.state(weights.facts["step"])
    return weights, read_stored(run, state)


def read_stored(run: RunFolder, path: Path, *, facts_only: bool = False) -> Stored:
    with run.reading(path):
        try:
            with safe_open(path, "np") as file:
                facts = {key: json.loads(text) for key, text in (file.metadata() or {}).items()}
                refuse_newer_format(facts["format_version"], path)
                names = [] if facts_only else file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise ValueError(error) from None
        if arrays:
            refuse_changed(Stored(arrays, facts))
    return Stored(arrays, facts)


def refuse_changed(stored: Stored) -> None:
    if "checksum" in stored.facts and stored.facts["checksum"] != _checksum(stored.arrays):
        raise ValueError("its weights have changed since they were saved")


def remove_states(run: RunFolder, but: Path | None = None) -> None:
    for path in run.states():
        if path != but:
            path.unlink()


def write_stored(stored: Stored, path: Path, run: RunFolder) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in stored.arrays.items()}
    facts = {"format_version": FORMAT_VERSION, "checksum": _checksum(arrays), **stored.facts}
    try:
        save_file(arrays, path, {key: json.dumps(value) for key, value in facts.items()})
    except SafetensorError as error:
        raise OSError(error) from None
    path.chmod(stat.S_IMODE(run.manifest.stat().st_mode))  # the library ignores the umask


def _checksum(arrays: Arrays) -> int:
    crc = 0
    for name in sorted(arrays):
        data = arrays[name].reshape(-1).view(np.uint8)
        for part in checked_parts(len(data)):
            crc = zlib.crc32(data[part].data, crc)
    return crc


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)

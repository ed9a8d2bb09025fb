"""A model as one file: the files of a run that scoring needs, packed, with quantised tables."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.base.errors import NceLmError
from nce_lm.base.workers import cached_property
from nce_lm.config.kinds import LANGUAGE_MODEL, MIXTURE, Kind
from nce_lm.io.clean import CleanText
from nce_lm.storage.run import BEST, COUNTS, HEAD, LONE, MANIFEST, MISREADINGS, Run
from nce_lm.storage.tensors import (
    MISMATCH,
    Arrays,
    Tensors,
    read_tensors,
    read_unchecked_bytes,
    write_tensors,
)

BITS = 8, 4, 2, 0  # for each number of a word's vector, from the commonest words to the rarest

# The distance between levels that suits a normal distribution best, in standard deviations.
_STEPS = {4: 0.335, 2: 0.996}
_KIND = "nce-lm model"
_MOST_TEXT_BYTES = 1 << 30


class Exported(Run):
    """It reads as the run did, but has no held-out text and no metrics."""

    def __init__(self, path: Path, arrays: Arrays | None = None) -> None:
        """`arrays` are those of one part, if the file holds a mixture."""
        super().__init__(path)
        if arrays:
            self._arrays = arrays
            return
        if not is_exported(path):
            raise NceLmError(
                f"{path} is not a model. Name a run's folder, or a file that `nce-lm export` made. "
                "An ARPA or KenLM file serves only as a part for `nce-lm interpolate`."
            )

    def has(self, *names: str) -> bool:
        return any(key.partition("/")[0] in names for key in self._arrays)

    def tensors(self, name: str) -> Tensors:
        arrays, facts = self.packed(name)
        if name == BEST:
            arrays = unpacked_weights(arrays, self.vocabulary.unigram())
        return Tensors(arrays, facts)

    def packed(self, name: str) -> Tensors:
        arrays = _under(name, self._arrays)
        if name == BEST:
            with self.reading(name):
                _check_tables(arrays, len(self.vocabulary), self.config.model.dim or 0)
        return Tensors(arrays, {"step": self.report.get("best_step")})

    def splits(self) -> list[str]:
        return []

    @contextmanager
    def open_text(self, split: str) -> Iterator[CleanText]:
        raise NceLmError(
            f"{self.path} is an exported model, and has no held-out text. Name a text."
        )

    def files(self) -> list[Path]:
        return [self.location]

    @property
    def folder_name(self) -> str:
        return str(self.report.get("run", self.path))

    def metrics(self) -> list[dict[str, float]]:
        raise NceLmError(f"{self.path} is an exported model, and has no metrics. Name its run.")

    def verify(self) -> None:
        """Opening it has checked every byte."""

    def damage(self, name: str, cause: object) -> NceLmError:
        return NceLmError(f"{self.path} is damaged ({cause}). Copy it again, or export it anew.")

    def _bytes(self, name: str) -> bytes:
        return _decompressed(self._arrays[name].data, name)

    def read(self, name: str) -> str:
        with self.reading(name):
            return self._bytes(name).decode()

    @cached_property
    def _arrays(self) -> Arrays:
        with self.reading(""):
            return read_tensors(self.location).arrays


@contextmanager
def opening_part(mixture: Run, name: str) -> Iterator[Run | Path]:
    """Yield a part of a mixture, to be loaded in the block: a model of ours, or a KenLM file."""
    if isinstance(mixture, Exported):
        yield Exported(mixture.path, mixture.packed(name).arrays)
        return
    with mixture.checking(name) as path:
        yield Exported(path) if is_exported(path) else path


def copy_as_one_file(run: Run, path: Path) -> None:
    """With nothing quantised or pruned that was not before."""
    tensors = {x: run.packed(x).arrays for x in (BEST, HEAD, LONE) if run.has(x)}
    tensors |= {COUNTS: counts.arrays} if (counts := run.counts) else {}
    write_tensors(path, as_one_file(packed_files(run.texts() | run.records_with({})), tensors))


def is_exported(path: Path) -> bool:
    """By how it begins, so that a damaged one is still known for what it is."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return b'"kind":"\\"%b' % _KIND.encode() in file.read(100)
    return False


def is_export_of(kind: Kind, path: Path) -> bool:
    """Return whether the file is an export of that kind of model, without loading the model.

    A mixture counts as a language model, since it serves wherever one does.
    """
    if not is_exported(path):
        return False
    try:
        manifest = json.loads(_decompressed(read_unchecked_bytes(path, MANIFEST), MANIFEST))
        kinds = {manifest["kind"], kind.name}
        return len(kinds) == 1 or kinds == {LANGUAGE_MODEL.name, MIXTURE.name}
    except (NceLmError, OSError, *MISREADINGS):  # It is damaged, or from a later release.
        return False


def _decompressed(packed: bytes | memoryview, name: str) -> bytes:
    unpacker = zlib.decompressobj()
    with suppress(zlib.error):
        data = unpacker.decompress(packed, _MOST_TEXT_BYTES)
    if not unpacker.eof:
        raise ValueError(f"its {name} cannot be unpacked")
    return data


def packed_files(files: Mapping[str, str], level: int = 6) -> Arrays:
    return {x: np.frombuffer(zlib.compress(files[x].encode(), level), np.uint8) for x in files}


def as_one_file(files: Arrays, tensor_files: Mapping[str, Arrays]) -> Tensors:
    """Of the packed files, and the tensors of the others."""
    for name, arrays in tensor_files.items():
        files = files | _prefixed(name, arrays)
    return Tensors(files, {"kind": _KIND})


def packed_weights(weights: Arrays, tiers: list[int]) -> Arrays:
    """`tiers` has the ids at which the tables go down to the next of `BITS`."""
    packed: Arrays = {}
    for name, array in weights.items():
        if name.endswith("words.weight"):
            for bits, rows in zip(BITS, np.split(array, tiers), strict=True):
                packed |= _prefixed(f"{name}/{bits}", quantised(rows, bits))
        elif name != "log_unigram":  # the vocabulary has it
            is_matrix = name.startswith("network.") and array.ndim > 1
            packed[name] = array.astype(np.float16) if is_matrix else array
    return packed


def unpacked_weights(packed: Arrays, unigram: Doubles) -> Arrays:
    """Any that are not packed stay as they are."""
    weights = {"log_unigram": np.log(unigram).astype(np.float32)}
    for name in {key.partition("/")[0] for key in packed}:
        if name in packed:
            weights[name] = packed[name].astype(np.float32, copy=False)
        else:
            weights[name] = np.concatenate([restored(*x) for x in tiers_of(packed, name)])
    return weights


def tiers_of(packed: Arrays, table: str) -> list[tuple[Arrays, int]]:
    """Each with its bits. A table that is not packed is one tier."""
    if table in packed:
        return [({"codes": packed[table]}, 32)]
    return [(_under(f"{table}/{bits}", packed), bits) for bits in BITS]


def _check_tables(packed: Arrays, size: int, dim: int) -> None:
    """Raises ValueError unless each has a vector for every word."""
    for table in {key.partition("/")[0] for key in packed if "words." in key}:
        tiers = tiers_of(packed, table)
        for tier, bits in tiers:
            rows = len(codes := tier["codes"])
            shapes: dict[str, tuple[int, ...]]
            shapes = {"codes": (rows, dim if bits == 32 else -(-dim * bits // 8))}
            shapes |= {"mean": (dim,)} if bits < 32 else {}
            shapes |= {"scales": (rows,)} if 0 < bits < 32 else {}
            is_typed = codes.dtype == (np.float32 if bits == 32 else np.uint8)
            if not is_typed or shapes != {name: x.shape for name, x in tier.items()}:
                raise ValueError(MISMATCH)
        if sum(len(tier["codes"]) for tier, _ in tiers) != size:
            raise ValueError(MISMATCH)


def quantised(rows: Floats, bits: int, is_centred: bool = True) -> Arrays:
    """A row is the mean of its tier, plus its own scale times levels that lie evenly around zero.
    A byte holds levels from as many equal parts of the row as fit.
    """
    mean = rows.sum(0) * np.float32(is_centred / max(len(rows), 1))
    if not bits:
        return {"mean": mean, "codes": np.zeros((len(rows), 0), np.uint8)}
    rows, top, parts = rows - mean, (1 << bits) - 1, 8 // bits
    steps = np.abs(rows).max(1, keepdims=True) * (2 / top)
    if bits in _STEPS:
        steps = np.minimum(steps, _STEPS[bits] * np.sqrt(np.square(rows).mean(1, keepdims=True)))
    codes = np.rint(rows / np.maximum(steps, 1e-30) + top / 2).clip(0, top)
    levels = codes - top / 2
    scales = (levels * rows).sum(1) / np.square(levels).sum(1)
    codes = np.pad(codes.astype(np.uint8), ((0, 0), (0, -len(mean) % parts)))
    shifted = [part << bits * index for index, part in enumerate(np.split(codes, parts, 1))]
    return {"mean": mean, "codes": np.bitwise_or.reduce(shifted), "scales": scales}


def restored(tier: Arrays, bits: int) -> Floats:
    mean, codes, top = tier["mean"], tier["codes"], (1 << bits) - 1
    if not bits:
        return np.tile(mean, (len(codes), 1))
    parts: list[Any] = [codes >> shift & top for shift in range(0, 8, bits)]
    levels = np.hstack(parts)[:, : len(mean)] - np.float32(top / 2)
    rows: Floats = mean + tier["scales"][:, None] * levels
    return rows


def _prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def _under(prefix: str, arrays: Arrays) -> Arrays:
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in arrays.items() if key.startswith(start)}

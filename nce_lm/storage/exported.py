"""Reads an exported file: a whole model in one safetensors file.

Each text file of a run becomes one tensor of zlib-compressed bytes, under the file's name. The
tensors of any other file go under that file's name and a slash, as in `best.safetensors/gamma`.
"""

import json
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import command
from nce_lm.base.properties import cached_property
from nce_lm.config.kinds import LANGUAGE_MODEL, MIXTURE, Kind
from nce_lm.io.documents import CleanText
from nce_lm.storage.layout import BEST, MANIFEST
from nce_lm.storage.quantisation import check_tables, dequantise_weights
from nce_lm.storage.stored_model import PARSING_ERRORS, StoredModel
from nce_lm.storage.tensors import (
    Arrays,
    Tensors,
    arrays_under,
    decompress_text,
    read_tensors,
    read_unchecked_bytes,
)

# The "kind" in the header of an exported file, which tells it from other safetensors files.
FILE_KIND = "nce-lm model"

# How the header begins. A value in its metadata is JSON inside a JSON string, hence the \".
_SIGNATURE = b'"kind":"\\"' + FILE_KIND.encode()
_SIGNATURE_WITHIN_BYTES = 100


class ExportedFile(StoredModel):
    """A file that `nce-lm export` made. Every byte of it is checked when it is first read."""

    def __init__(self, path: Path, arrays: Arrays | None = None) -> None:
        """Open the file or, if `arrays` are given, the member of a mixture that they make up."""
        super().__init__(path)
        if arrays:
            self._arrays = arrays
        elif path.is_file() and path.stat().st_size == 0:
            raise NceLmError(f"{path} is empty, so it is not a model. Is it still being copied?")
        elif not is_exported(path):
            raise NceLmError(
                f"{path} is not a model. Name a run's folder, or a file that {command('export')} "
                "made. An ARPA or KenLM file can be used only in a mixture, through `nce-lm "
                "interpolate`."
            )

    @property
    def run_name(self) -> str:
        return str(self.report.get("run", self.path))

    def has(self, name: str) -> bool:
        return any(key.partition("/")[0] == name for key in self._arrays)

    def read_bytes(self, name: str) -> bytes:
        return decompress_text(self._arrays[name].data, name)

    def read_text(self, name: str) -> str:
        with self.reading(name):
            return self.read_bytes(name).decode()

    def tensors(self, name: str) -> Tensors:
        arrays = arrays_under(name, self._arrays)
        if name == BEST:
            with self.reading(name):
                check_tables(arrays, len(self.vocabulary), self.config.model.dim or 0)
        return Tensors(arrays, {"step": self.best_step})

    def best_weights(self) -> Arrays:
        return dequantise_weights(self.tensors(BEST).arrays, self.vocabulary.unigram())

    def splits(self) -> list[str]:
        return []

    def open_text(self, split: str) -> AbstractContextManager[CleanText]:
        raise NceLmError(
            f"{self.path} is an exported model, and has no held-out text. Name a text."
        )

    def files(self) -> list[Path]:
        return [self.location]

    def damage(self, name: str, cause: object) -> NceLmError:
        return NceLmError(f"{self.path} is damaged ({cause}). Copy it again, or export it anew.")

    @cached_property
    def _arrays(self) -> Arrays:
        with self.reading(self.path.name):
            return read_tensors(self.location).arrays


def is_exported(path: Path) -> bool:
    """Return whether a file begins as an exported model does, even if the rest is damaged."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _SIGNATURE in file.read(_SIGNATURE_WITHIN_BYTES)
    return False


def is_export_of(kind: Kind, path: Path) -> bool:
    """Return whether the file is an export of that kind of model, without loading the model.

    A mixture counts as a language model, since it serves wherever one does.
    """
    if not is_exported(path):
        return False
    try:
        manifest = json.loads(decompress_text(read_unchecked_bytes(path, MANIFEST), MANIFEST))
        stored_kind = manifest["kind"]
    except (NceLmError, OSError, *PARSING_ERRORS):  # It is damaged, or from a later release.
        return False
    language_models = (LANGUAGE_MODEL.name, MIXTURE.name)
    if kind.name in language_models:
        return stored_kind in language_models
    return bool(stored_kind == kind.name)

"""Puts an exported file together, for any kind of model. `exported` describes the format."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base.compression import COMPRESSED_SUFFIXES
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.io.files import Source
from nce_lm.io.outputs import OutputFile
from nce_lm.storage.exported import FILE_KIND, is_export_of
from nce_lm.storage.layout import MANIFEST, REPORT
from nce_lm.storage.manifest import Manifest, new_manifest, seal_manifest, seal_report
from nce_lm.storage.migrations import FORMAT_VERSION, KEYS_FOR_OLD_RUNS
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays, Tensors, with_prefix

# The keys of a manifest that stay in the run folder. With the hash of the corpus, whoever knows the
# rest of the text could confirm a guess at a secret.
_KEYS_NOT_EXPORTED = ("documents", "checksums", "corpus", *KEYS_FOR_OLD_RUNS)


def export_target(
    stored: StoredModel, out: Path, valid: Sequence[Source], overwrite: bool, description: str
) -> OutputFile:
    """Return the output file for any export of a model, or refuse an `out` that is no file.

    `valid` is the held-out text that the export is measured on. It counts as an input, as the
    model's files do. `description` is what messages call such a file, such as "ARPA file".
    """
    stored.refuse_if_replaced()  # An export reads files of the run that scoring has not loaded.
    if out.exists() and not out.is_file():
        raise ConfigError(f"{option('--out')} {out} is a folder or a device. Name a file.")
    made_from = [*stored.files(), *(source.origin for source in valid)]
    return OutputFile(out, description, made_from, overwrite)


def model_target(
    stored: StoredModel, out: Path, valid: Sequence[Source], overwrite: bool
) -> OutputFile:
    """Return the output file for a .ncelm export, which may replace one of the same kind."""
    if out.suffix.lower() in (*COMPRESSED_SUFFIXES, ".zip"):
        raise ConfigError(
            f"a model file is memory-mapped, so it cannot be compressed as {out.suffix}. Name it "
            f"{out.with_suffix('')}, and use {option('--max-size')} for a smaller one."
        )
    target = export_target(stored, out, valid, overwrite, "model of this kind")
    return replace(target, is_earlier_output=partial(is_export_of, stored.kind))


def compress_texts(texts: Mapping[str, str], level: int = 6) -> Arrays:
    """Return each text file as an array of bytes, compressed by zlib at that level."""
    return {
        name: np.frombuffer(zlib.compress(text.encode(), level), np.uint8)
        for name, text in texts.items()
    }


def assemble_export(compressed_texts: Arrays, tensor_files: Mapping[str, Arrays]) -> Tensors:
    """Return the contents of an exported file that holds those text files and files of tensors."""
    arrays = dict(compressed_texts)
    for name, tensors in tensor_files.items():
        arrays |= with_prefix(name, tensors)
    return Tensors(arrays, {"kind": FILE_KIND})


def manifest_and_report(
    stored: StoredModel,
    report_changes: dict[str, Any],
    manifest_changes: dict[str, Any] | None = None,
) -> dict[str, str]:
    """Return the texts of the manifest and the report for a model that is made from this one.

    The new model may be handed on, so its paths do not show where the user keeps things.
    """
    facts = _shareable_manifest(stored) | (manifest_changes or {})
    manifest = seal_manifest(new_manifest(facts))
    report = stored.report | {
        "format_version": FORMAT_VERSION,
        "run": shareable_path(stored.run_name),
    }
    report = seal_report(report | report_changes, manifest["id"])
    return {MANIFEST: json.dumps(manifest), REPORT: json.dumps(report)}


def shareable_path(path: str) -> str:
    """Return a path as it is if it leads down from the working folder, or else its last part."""
    is_local = not Path(path).is_absolute() and ".." not in Path(path).parts
    return path if is_local else Path(path).name


def _shareable_manifest(stored: StoredModel) -> Manifest:
    facts = {key: value for key, value in stored.manifest.items() if key not in _KEYS_NOT_EXPORTED}
    with stored.reading(MANIFEST):
        for key in ("sources", "init_from"):
            if facts.get(key):
                facts[key] = shareable_path(facts[key])
        if "parts" in facts:  # These are the members of a mixture.
            facts["parts"] = [
                member | {"source": shareable_path(member["source"])} for member in facts["parts"]
            ]
    return facts

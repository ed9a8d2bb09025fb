"""Reads what earlier releases stored, so that the rest of the program sees only today's format.

No file is ever changed: a model is upgraded in memory each time that it is opened. This module
upgrades what all kinds of model have. `lm/migrations.py` and `classifier/migrations.py` upgrade
their own tensors.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nce_lm.base.errors import NceLmError, log
from nce_lm.base.names import command

FORMAT_VERSION = 7

# `upgrade` adds these to a manifest, to say how its release prepared and reported on the text.
KEYS_FOR_OLD_RUNS = ("thins", "reports_flat_penalty")

# Every language model's config.yaml has these, and a file that someone wrote hardly has them all.
_KEYS_OF_STORED_CONFIG = {
    "input.errors",
    "text.unk",
    "train.window",
    "eval.oov_penalty",
    "runtime.threads",
}
# How releases behaved before they had each setting.
_OLD_TEXT_SETTINGS: dict[str, object] = {"text.normalise": False}
_OLD_MODEL_SETTINGS = {
    "model.ngrams": 0,
    "model.gate_dim": 32,
    "model.cache": False,
    "train.repeats": "keep",
    "model.memory": False,
}

# Before format 5, a checksum covered blocks of this size, and at most this many of them.
_SAMPLED_BLOCK_BYTES = 1 << 20
_MAX_SAMPLED_BLOCKS = 128


class Metadata(NamedTuple):
    """What a model says of itself, in its manifest, its config.yaml and its report."""

    manifest: dict[str, Any]
    settings: dict[str, object]
    report: dict[str, Any]  # It is empty until the run has finished.


def upgrade(metadata: Metadata, read_vocabulary: Callable[[], str]) -> Metadata:
    """Return the metadata as today's release would have written it.

    The manifest's `format_version` stays that of the files. `read_vocabulary` returns the text of
    vocabulary.tsv.
    """
    version = metadata.manifest["format_version"]
    manifest = {"sources": None} | metadata.manifest  # Format 1 did not record the sources.
    report = metadata.report
    if version < 6 and "corpus_tokens" not in manifest:
        word_counts = read_vocabulary().split()[1::2]  # Each line has a word and its count.
        manifest["corpus_tokens"] = sum(map(int, word_counts))
    if version < 3:  # There was no training state to resume from.
        manifest = {"held_out": None, "init_from": None, "ranks": None} | manifest
    if version < 4 and report.get("calibration"):
        # Scoring can use a constant in place of ln Z. These formats have only ln Z's mean for that.
        calibration = report["calibration"]
        calibration = calibration | {"log_z_constant": calibration["log_z_mean"]}
        report = report | {"calibration": calibration}
    if version < 5:  # A document was a whole file, even in a file of records.
        manifest["documents_are_files"] = True
    # Before format 6, every unknown word cost the same, and only exact repeats were thinned out.
    manifest["reports_flat_penalty"] = version < 6
    manifest["thins"] = "exact" if version < 6 else "near"
    return Metadata(manifest, _OLD_TEXT_SETTINGS | upgrade_settings(metadata.settings), report)


def upgrade_settings(settings: dict[str, object]) -> dict[str, object]:
    """If these are the settings of a stored language model, add any that its release lacked.

    A config.yaml has no version, and may be given to --config without its folder. So it is
    recognised by its keys.
    """
    if settings.keys() >= _KEYS_OF_STORED_CONFIG:
        return _OLD_TEXT_SETTINGS | _OLD_MODEL_SETTINGS | settings
    return settings


# The next four answer what `--resume` asks of an upgraded manifest. `upgrade` does not write their
# answers into it, because an export would copy them.


def has_training_state(manifest: dict[str, Any]) -> bool:
    """Return whether the run saved what it needs to go on. Formats 1 and 2 did not."""
    return bool(manifest["ranks"])  # `upgrade` sets this to None for those formats.


def was_text_held_out(manifest: dict[str, Any], if_unknown: bool) -> bool:
    """Return whether the validation text was cut from the corpus. Formats 1 and 2 do not say."""
    held_out: bool | None = manifest["held_out"]
    return if_unknown if held_out is None else held_out


def were_secrets_replaced(manifest: dict[str, Any]) -> bool:
    """Return whether the corpus's secrets were replaced. A release that does not say never did."""
    return bool(manifest.get("replaced_secrets", False))


def were_documents_whole_files(manifest: dict[str, Any]) -> bool:
    """Return whether the run took even a file of records as one document, as formats 1 to 4 did."""
    return "documents_are_files" in manifest


def refuse_newer_format(version: int, path: Path) -> None:
    """Raise NceLmError if a file was written by a later release than this one."""
    if version > FORMAT_VERSION:
        raise NceLmError(
            f"{path} is in format version {version}, and this nce-lm reads up to version "
            f"{FORMAT_VERSION}. Upgrade nce-lm."
        )


def has_whole_checksums(version: int) -> bool:
    """Return whether the checksums of that format cover every byte, and not just a sample."""
    return version >= 5


def is_sealed(manifest: dict[str, Any]) -> bool:
    """Return whether a manifest is *sealed*: it must have an id and a checksum of itself."""
    return has_whole_checksums(manifest["format_version"]) or "id" in manifest


def warn_of_partial_checksums(path: Path, manifest: dict[str, Any]) -> None:
    """Tell the user that a run which is not sealed cannot be verified whole."""
    log.warning(
        f"{path} is in format {manifest['format_version']}, whose checksums cover only its texts "
        f"and a sample of its tensors. {command('export')} makes a file that is checked whole."
    )


def sampled_crc_of_file(path: Path) -> int:
    """Return a file's checksum as formats 1 to 4 have it: the CRC-32 of a sample of its bytes."""
    crc = 0
    with path.open("rb") as file:
        for start in _sampled_block_starts(path.stat().st_size):
            file.seek(start)
            crc = zlib.crc32(file.read(_SAMPLED_BLOCK_BYTES), crc)
    return crc


def sampled_crc_of_tensors(tensors: Iterable[memoryview]) -> int:
    """Return the checksum of some tensors' bytes as formats 1 to 4 have it."""
    crc = 0
    for data in tensors:
        for start in _sampled_block_starts(len(data)):
            crc = zlib.crc32(data[start : start + _SAMPLED_BLOCK_BYTES], crc)
    return crc


def _sampled_block_starts(size: int) -> Iterator[int]:
    """Yield where each sampled block starts. The blocks are spread evenly over `size` bytes."""
    blocks_per_stride = 1 + size // (_MAX_SAMPLED_BLOCKS * _SAMPLED_BLOCK_BYTES)
    yield from range(0, size, blocks_per_stride * _SAMPLED_BLOCK_BYTES)

"""The one place that knows the older formats. The rest of the program sees only today's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Doubles
from nce_lm.base.errors import NceLmError, log
from nce_lm.lm.ngrams.migrations import trie_of
from nce_lm.lm.ngrams.trie import Trie

FORMAT_VERSION = 7

# Every language model's config.yaml has these, and a file that someone wrote hardly has them all.
_STORED_KEYS = {"input.errors", "text.unk", "train.window", "eval.oov_penalty", "runtime.threads"}
_OLD_TEXT: dict[str, object] = {"text.normalise": False}
_MAX_STORED_HASHES = 100_000  # of a classifier's texts, in format 6


class Stored(NamedTuple):
    """What a run says of itself. `format_version` stays that of its files."""

    manifest: dict[str, Any]
    settings: dict[str, object]
    report: dict[str, Any]  # empty until the run has finished


def upgrade(stored: Stored, read_vocabulary: Callable[[], str]) -> Stored:
    """As today's release would have written it. No file is changed."""
    manifest, settings, report = stored
    version = manifest["format_version"]
    manifest = {"sources": None} | manifest  # not recorded in format 1
    if version < 6 and "corpus_tokens" not in manifest:
        manifest["corpus_tokens"] = sum(map(int, read_vocabulary().split()[1::2]))
    if version < 3:  # there was no training state to resume from
        manifest = {"held_out": None, "init_from": None, "ranks": None} | manifest
    if version < 4 and (calibration := report.get("calibration")):
        constant = {"log_z_constant": calibration["log_z_mean"]}
        report = report | {"calibration": calibration | constant}
    if version < 5:
        manifest["documents_are_files"] = True  # even in a stream of records
    manifest["reports_flat_penalty"] = version < 6  # for an unknown word, whatever its spelling
    manifest["thins"] = "exact" if version < 6 else "near"
    return Stored(manifest, _OLD_TEXT | upgrade_settings(settings), report)


def upgrade_settings(settings: dict[str, object]) -> dict[str, object]:
    """A config.yaml has no version, and may be given to --config without its folder."""
    if settings.keys() >= _STORED_KEYS:  # counts came with format 4, and the others with 5
        older = {"model.ngrams": 0, "train.repeats": "keep", "model.memory": False}
        return _OLD_TEXT | older | settings
    return settings


def upgrade_counts(arrays: dict[str, Any], order: int, size: int, end_id: int) -> Trie:
    if "keys" not in arrays:
        return Trie(arrays, end_id)
    log.info("Converting the counts of format 4. `nce-lm export` makes a file that opens at once.")
    return trie_of(arrays["keys"], arrays["sums"], order, size, end_id)


def upgrade_classifier(weights: dict[str, Array]) -> dict[str, Array]:
    """Return a classifier's weights as today's format has them. Its answers do not change.

    Format 6 read a text as a set of terms, trusted every text, and had plain sigmoids.
    """
    if "reference_length" in weights:
        return weights
    return {name: array for name, array in weights.items() if name != "hashes"} | {
        "reference_length": np.array(0),
        "full_coverage": np.zeros(0, np.float32),
        "counts_symbols": np.zeros(0, np.uint8),
        "is_one_vs_all": np.array(not weights["are_exclusive"], np.uint8),
        "competition": np.array(0, np.float32),
        "knots": np.array([0, 1], np.float32),
        "knot_logits": np.array([0, 1], np.float32),
    }


def upgrade_trained_texts(weights: dict[str, Array]) -> tuple[Doubles, float]:
    """Return the hashes of the texts that a classifier without signatures has learnt, and the
    limit below which that list is complete.

    A run of format 6 has the lowest of its hashes among its weights. An export has none.
    """
    if "hashes" not in weights:
        return np.zeros(0), 0.0
    hashes = weights["hashes"]
    return hashes, float(hashes.max()) if len(hashes) == _MAX_STORED_HASHES else 1.0


def refuse_newer_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise NceLmError(
            f"{path} is in format version {version}, and this nce-lm reads up to version "
            f"{FORMAT_VERSION}. Upgrade nce-lm."
        )

"""`nce-lm export` for a classifier: the rows that matter most, in one file of a given size."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm import core
from nce_lm.base import units
from nce_lm.base.arrays import Floats
from nce_lm.base.errors import ConfigError
from nce_lm.classifier.copies import TrainedTexts
from nce_lm.classifier.coverage import TypicalTexts
from nce_lm.classifier.evaluation import measure
from nce_lm.classifier.model import (
    Labeller,
    core_of,
    labeller_of,
    packed,
    rows_of,
    texts_of,
    weights_of,
)
from nce_lm.classifier.pruning import with_rows, without_rare_rows
from nce_lm.classifier.reading import kept_examples
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.config.loading import dump_settings
from nce_lm.config.schema import ClassifierConfig, Config
from nce_lm.io.files import Source
from nce_lm.storage.exported import ExportedFile
from nce_lm.storage.exporting import (
    assemble_export,
    compress_texts,
    manifest_and_report,
    model_target,
)
from nce_lm.storage.layout import CONFIG, FEATURES, LABELS, REPORT
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.tensors import Arrays, Tensors, estimate_file_size, write_tensors

_SLACK_BYTES = 400  # for the offsets and the checksum
_MIN_ROWS = 100
_BLOCK_ROWS = 1 << 14
_MAX_COMPARED_SCORES = 1 << 22


def export(
    labeller: Labeller,
    out: Path,
    max_size: int | None,
    valid: Sequence[Source],
    config: Config,
    keep_rare: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Write the file, and return what `export --json` prints."""
    run = labeller.run
    if not run:
        raise ConfigError(
            f"{labeller.path} is fastText's. It is one file already, and every -m takes it."
        )
    with model_target(run, out, valid, overwrite).writing() as draft:
        features = run.config.classifier
        examples = kept_examples(run)
        typical = TypicalTexts.of(examples, labeller.labels) if examples else None
        weights = weights_of(run)
        num_rows = len(weights["buckets"])
        weights["counts"] = np.broadcast_to(weights["counts"], num_rows)

        if not keep_rare:
            weights = without_rare_rows(weights, features, typical)
        if len(weights["buckets"]) == 0:
            raise ConfigError(
                f"all that {run.path} knows may come from single texts, which the file would give "
                "away. Train on more, or add --keep-rare."
            )
        files = _text_files(run)
        is_cut = max_size is not None and _size_of_file(files, weights) > max_size
        if max_size is not None and is_cut:
            weights = _cut_to_size(weights, files, max_size, features, typical)
        write_tensors(draft, _as_file(files, weights))

        exported = replace(labeller_of(ExportedFile(draft)), path=out)
        facts: dict[str, Any] = {
            "path": str(out),
            "bytes": draft.stat().st_size,
            "features": len(weights["buckets"]),
            "features_before": num_rows,
            "before": None,
            "after": None,
            "labels_changed": None,
        }
        if valid:
            trained = TrainedTexts.of_run(run)
            facts["before"] = measure(labeller, valid, config, 1, trained)
            facts["after"] = measure(exported, valid, config, 1, trained)
        if not (facts["before"] and facts["before"]["examples"]):
            facts |= _held_out_figures(run, keep_rare, is_cut)
        if examples and not facts["before"]:
            texts = texts_of([example.text for example in examples])
            is_changed = labeller.likeliest(texts, 1)[0] != exported.likeliest(texts, 1)[0]
            facts["labels_changed"] = float(is_changed.mean())
    return facts


def _held_out_figures(run: StoredModel, keep_rare: bool, is_cut: bool) -> dict[str, Any]:
    """Return the figures before and after the export, if training has measured them."""
    with run.reading(REPORT):
        before = run.report["valid"]
        after = before if keep_rare else run.report.get("valid_exported")
    if is_cut or not after:
        return {"before": None, "after": None}
    return {"before": before, "after": after}


def _text_files(run: StoredModel) -> Arrays:
    """Return the run's settings, labels and records, without any path or held-out figure."""
    records = manifest_and_report(
        run,
        {"valid": None, "valid_exported": None, "run": None},
        {"sources": None, "init_from": None},
    )
    texts = {CONFIG: dump_settings(run.config, CLASSIFIER), LABELS: run.read_text(LABELS)}
    return compress_texts(texts | records)


def _as_file(files: Arrays, weights: Arrays) -> Tensors:
    """Return the contents of the file. Of the features' counts it has only the lowest."""
    counts = weights["counts"]
    lowest_count = np.array(counts.min() if len(counts) else 1, counts.dtype)
    return assemble_export(files, {FEATURES: weights | {"counts": lowest_count}})


def _size_of_file(files: Arrays, weights: Arrays) -> int:
    return estimate_file_size(_as_file(files, weights)) + _SLACK_BYTES


def _cut_to_size(
    weights: Arrays,
    files: Arrays,
    max_size: int,
    features: ClassifierConfig,
    typical: TypicalTexts | None,
) -> Arrays:
    """Return the model with the rows that are worth most, at 4 bits.

    More rows are worth more than more bits. A row's worth is how far it moves how many texts.
    """
    counts = weights["counts"]
    fixed_bytes = _size_of_file(files, with_rows(weights, np.arange(0), features, None))
    row_bytes = weights["vectors"].shape[1] // 2 + 8  # with its bucket and its scale
    min_size = fixed_bytes + min(_MIN_ROWS, len(counts)) * row_bytes
    if max_size < min_size:
        raise ConfigError(
            "--max-size is too small for this classifier. Give at least "
            f"{units.size_at_least(min_size)}."
        )
    square_norms = []
    for start in range(0, len(counts), _BLOCK_ROWS):
        block = rows_of(weights, slice(start, start + _BLOCK_ROWS))
        square_norms.append(np.vecdot(block, block))
    worth = np.concatenate(square_norms) * counts**1.5
    rows = np.sort(np.argsort(-worth, kind="stable")[: (max_size - fixed_bytes) // row_bytes])
    cut = with_rows(weights, rows, features, typical) | packed(rows_of(weights, rows), 4)

    # Fewer rows add up to less, which would lower every probability. Least squares makes up for it.
    if typical:
        before = _scores_without_biases(weights, features, typical)
        after = _scores_without_biases(cut, features, typical)
        cut["scales"] = cut["scales"] * ((before @ after + 1e-9) / (after @ after + 1e-9))
    return cut


def _scores_without_biases(
    weights: Arrays, features: ClassifierConfig, typical: TypicalTexts
) -> Floats:
    """Return the scores of the typical texts for the first labels, as many as fit in memory."""
    num_labels = min(len(weights["biases"]), max(_MAX_COMPARED_SCORES // len(typical.labels), 1))
    plain = weights | {
        "vectors": weights["vectors"][:num_labels],
        "biases": np.zeros(num_labels, np.float32),
        "calibration": np.array([1, 0], np.float32),
        "full_coverage": np.zeros(0, np.float32),
        "counts_symbols": np.zeros(0, np.uint8),
    }
    return core.Predictor(core_of(plain, features)).scores(typical.texts)[0]

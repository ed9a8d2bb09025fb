"""`nce-lm export` for a classifier: the rows that matter most, in one file of a given size."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm.base import units
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.classifier.copies import read_trained_texts
from nce_lm.classifier.coverage import TypicalTexts
from nce_lm.classifier.evaluation import measure_new_texts
from nce_lm.classifier.example import Example
from nce_lm.classifier.features import pack_texts
from nce_lm.classifier.kept_examples import read_kept_examples
from nce_lm.classifier.loading import load_stored
from nce_lm.classifier.meter import Figures
from nce_lm.classifier.model import ClassifierModel
from nce_lm.classifier.pruning import drop_rare_rows, keep_rows, shrink, shrunk_row_bytes
from nce_lm.classifier.weights import Weights, read_weights
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.config.loading import dump_settings
from nce_lm.config.schema import Config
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

_SLACK_BYTES = 400  # The estimate of a file's size lacks its offsets and its checksum.
_MIN_ROWS = 100  # A size that has room for fewer is refused.


def export(
    model: ClassifierModel,
    out: Path,
    max_size: int | None,
    valid: Sequence[Source],
    config: Config,
    keep_rare: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Write the exported file, and return what `export --json` prints.

    `max_size` is in bytes. Unless `keep_rare`, the file has no feature that only one text has.

    What the export costs is measured on `valid`, which `config` says how to read. If that has no
    new text, the figures are those from training. Failing those too, the result gives the fraction
    of the run's kept examples whose label has changed.
    """
    stored = model.stored
    if not stored:
        raise ConfigError(
            f"{model.path} is a fastText model. It is one file already, and can be used as it is."
        )
    with model_target(stored, out, valid, overwrite).writing() as draft:
        examples = read_kept_examples(stored)
        typical = TypicalTexts.from_examples(examples, model.labels) if examples else None
        all_weights = read_weights(stored)
        weights = all_weights if keep_rare else drop_rare_rows(all_weights, typical)
        _refuse_if_empty(weights, stored)

        text_files = _text_files(stored)
        is_shrunk = False
        if max_size is not None and _file_size(text_files, weights) > max_size:
            weights = shrink(weights, _rows_that_fit(text_files, weights, max_size), typical)
            is_shrunk = True
        write_tensors(draft, _file_contents(text_files, weights))

        exported = replace(load_stored(ExportedFile(draft)), path=out)
        before, after = _figures_on_valid(model, exported, valid, config)
        if not before and not is_shrunk:
            before, after = _figures_from_training(stored, keep_rare)
        labels_changed = None
        score_change = None
        if examples and not before and model.is_scorer:
            score_change = _mean_score_change(model, exported, examples)
        elif examples and not before:
            labels_changed = _fraction_relabelled(model, exported, examples)
        return {
            "path": str(out),
            "bytes": draft.stat().st_size,
            "features": weights.num_rows,
            "features_before": all_weights.num_rows,
            "before": before,
            "after": after,
            "labels_changed": labels_changed,
            "score_change": score_change,
        }


def _refuse_if_empty(weights: Weights, stored: StoredModel) -> None:
    if weights.num_rows == 0 and not weights.head:
        raise ConfigError(
            f"every feature of {stored.path} may come from a single text, which the file could "
            f"reveal. Train on more examples, or add {option('--keep-rare')}."
        )


def _text_files(stored: StoredModel) -> Arrays:
    """Return the export's text files, compressed. They have no path and no held-out figure."""
    texts = {CONFIG: dump_settings(stored.config, CLASSIFIER), LABELS: stored.read_text(LABELS)}
    texts |= manifest_and_report(
        stored,
        report_changes={"valid": None, "valid_exported": None, "run": None},
        manifest_changes={"sources": None, "init_from": None},
    )
    return compress_texts(texts)


def _file_contents(text_files: Arrays, weights: Weights) -> Tensors:
    """Return the contents of the file. Of the features' counts it has only the lowest."""
    lowest_count = weights.counts.min() if weights.num_rows else 1
    arrays = weights.as_arrays() | {"counts": np.array(lowest_count, weights.counts.dtype)}
    return assemble_export(text_files, {FEATURES: arrays})


def _file_size(text_files: Arrays, weights: Weights) -> int:
    return estimate_file_size(_file_contents(text_files, weights)) + _SLACK_BYTES


def _rows_that_fit(text_files: Arrays, weights: Weights, max_size: int) -> int:
    """Return how many shrunk rows a file of that size has room for, or raise ConfigError."""
    without_rows = keep_rows(weights, np.arange(0), typical=None)
    fixed_bytes = _file_size(text_files, without_rows)
    row_bytes = shrunk_row_bytes(weights.dim)
    min_size = fixed_bytes + min(_MIN_ROWS, weights.num_rows) * row_bytes
    if max_size < min_size:
        cause = ", whose embeddings cannot be pruned" if weights.head else ""
        raise ConfigError(
            f"{option('--max-size')} is too small for this classifier{cause}. Give at least "
            f"{units.format_size_rounded_up(min_size)}."
        )
    return (max_size - fixed_bytes) // row_bytes


def _figures_on_valid(
    original: ClassifierModel, exported: ClassifierModel, valid: Sequence[Source], config: Config
) -> tuple[Figures, Figures] | tuple[None, None]:
    """Return both models' figures on the texts of `valid` that are new, if it has any."""
    if not valid:
        return None, None
    assert original.stored is not None
    trained = read_trained_texts(original.stored)
    before = measure_new_texts(original, valid, config, trained, threads=1)
    after = measure_new_texts(exported, valid, config, trained, threads=1)
    if before["examples"] == 0:
        return None, None
    return before, after


def _figures_from_training(
    stored: StoredModel, keep_rare: bool
) -> tuple[Figures, Figures] | tuple[None, None]:
    """Return the held-out figures before and after an export, if training has measured them."""
    with stored.reading(REPORT):
        before = stored.report["valid"]
        after = before if keep_rare else stored.report.get("valid_exported")
        _require_numbers(before or {})
        _require_numbers(after or {})
    if not after:
        return None, None
    return before, after


def _require_numbers(figures: Figures) -> None:
    """Raise ValueError unless each stored figure is a number, apart from the two lists."""
    for key, value in dict(figures).items():
        is_list = key in ("confusions", "unknown_labels")
        if not is_list and not isinstance(value, int | float | None):
            raise ValueError(f"its {key} is not a number")


def _mean_score_change(
    original: ClassifierModel, exported: ClassifierModel, examples: list[Example]
) -> float:
    texts = pack_texts([example.text for example in examples])
    return float(np.abs(original.scores(texts) - exported.scores(texts)).mean())


def _fraction_relabelled(
    original: ClassifierModel, exported: ClassifierModel, examples: list[Example]
) -> float:
    """Return the fraction of the examples for which the two models' likeliest labels differ."""
    texts = pack_texts([example.text for example in examples])
    labels_before, _ = original.predict(texts, top=1)
    labels_after, _ = exported.predict(texts, top=1)
    return float((labels_before != labels_after).mean())

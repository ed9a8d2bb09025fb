"""`nce-lm export` for a classifier: the rows that matter most, in one file of a given size."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nce_lm import core, units
from nce_lm.classifier.evaluation import evaluate
from nce_lm.classifier.model import Labeller, core_of, labeller_of, packed, rows_of, texts_of
from nce_lm.classifier.reading import kept_examples
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.config.loading import dump_settings
from nce_lm.config.schema import Config
from nce_lm.errors import ConfigError
from nce_lm.export.formats import model_target
from nce_lm.sources.files import Source
from nce_lm.storage.exported import Exported, as_one_file, packed_files
from nce_lm.storage.run import CONFIG, FEATURES, LABELS, Run
from nce_lm.storage.tensors import Arrays, size_of, write_tensors

_SLACK = 400  # bytes, for the offsets and the checksum
_FEWEST_ROWS = 100
_BLOCK_ROWS = 1 << 14


def export(
    labeller: Labeller,
    out: Path,
    max_size: int | None,
    valid: Sequence[Source],
    config: Config,
    keep_rare: bool,
    overwrite: bool,
) -> dict[str, Any]:
    """Returns what `export --json` prints. With `valid`, that has the figures before and after."""
    if not (run := labeller.run):
        raise ConfigError(
            f"{labeller.path} is fastText's. It is one file already, and every -m takes it."
        )
    with model_target(run, out, valid, overwrite).writing() as draft:
        weights = run.tensors(FEATURES).arrays
        counts = np.broadcast_to(weights["counts"], len(weights["buckets"]))
        weights.pop("hashes", None)
        texts = {CONFIG: dump_settings(run.config, CLASSIFIER), LABELS: run.read(LABELS)}
        files = packed_files(texts | run.records_with({"valid": None}))
        rows = np.flatnonzero(counts > (not keep_rare))
        if not len(rows):
            raise ConfigError(
                f"all that {run.path} knows may come from single texts, which the file would give "
                "away. Train on more, or add --keep-rare."
            )
        weights["counts"] = np.array(counts[rows].min())
        kept = _only(weights, rows)
        if max_size and size_of(as_one_file(files, {FEATURES: kept})) + _SLACK > max_size:
            fixed = size_of(as_one_file(files, {FEATURES: _only(weights, rows[:0])})) + _SLACK
            kept = _as_sure_as(kept, _within(kept, counts[rows], max_size, fixed), run)
        write_tensors(draft, as_one_file(files, {FEATURES: kept}))
        facts: dict[str, Any] = {"path": str(out), "bytes": draft.stat().st_size}
        facts |= {"features": len(kept["buckets"]), "features_before": len(counts)}
        after = replace(labeller_of(Exported(draft)), path=out)
        for key, model in {"before": labeller, "after": after}.items():
            facts[key] = evaluate(model, valid, config, 1) if valid else None
    return facts


def _only(weights: Arrays, rows: Any) -> Arrays:
    return weights | {name: weights[name][rows] for name in ("buckets", "codes", "scales")}


def _within(weights: Arrays, counts: Any, size: int, fixed: int) -> Arrays:
    """More rows are worth more than more bits. A row's worth is how far it moves how many texts."""
    row_bytes = weights["vectors"].shape[1] // 2 + 8
    if size < (least := fixed + min(_FEWEST_ROWS, len(counts)) * row_bytes):
        raise ConfigError(
            "--max-size is too small for this classifier. Give at least "
            f"{units.size_at_least(least)}."
        )
    blocks = (
        rows_of(weights, slice(at, at + _BLOCK_ROWS)) for at in range(0, len(counts), _BLOCK_ROWS)
    )
    worth = np.concatenate([np.vecdot(x, x) for x in blocks]) * counts**1.5
    rows = np.sort(np.argsort(-worth, kind="stable")[: (size - fixed) // row_bytes])
    return _only(weights, rows) | packed(rows_of(weights, rows), 4)


def _as_sure_as(before: Arrays, after: Arrays, run: Run) -> Arrays:
    """Fewer rows add up to less, which would lower every probability."""
    if not (texts := [x.text for x in kept_examples(run)]):
        return after
    models = (core.Predictor(core_of(x, run.config.classifier)) for x in (before, after))
    old, new = (model.hidden(texts_of(texts)) for model in models)
    return after | {"scales": after["scales"] * ((old @ new + 1e-9) / (new @ new + 1e-9))}

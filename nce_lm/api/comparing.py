"""Gathers the settings and the figures of several runs, for `nce-lm compare`.

Only settings, reports and metrics are read, so it needs neither torch nor the weights.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import command
from nce_lm.config.kinds import CLASSIFIER, LANGUAGE_MODEL, MIXTURE, TEXT_EMBEDDINGS, WORD_VECTORS
from nce_lm.lm.migrations import reported_figures
from nce_lm.storage.layout import LABELS, REPORT, SPLITS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.training.comparison import comparability
from nce_lm.training.comparison.comparability import Conditions
from nce_lm.training.comparison.differences import METHOD_KEYS, find_differences, read_settings
from nce_lm.training.comparison.opening import open_runs

# The names of the conditions of a classifier's or of text embeddings' held-out figures.
HELD_OUT_COUNT = "number of held-out examples"
TARGET = "what is predicted"

_COST_KEYS = (
    "seconds",
    "tokens_per_second",
    "tokens_trained",
    "examples_trained",
    "records_trained",
)
# The held-out figures of classifiers, scorers and text embeddings that measure their skill.
_SKILL_KEYS = (
    "precision_at_1",
    "recall_at_1",
    "macro_f1",
    "calibration_error",
    "spearman",
    "mean_absolute_error",
    "agreement",
)


@dataclass(frozen=True)
class Comparison:
    """Several runs of one kind, side by side."""

    runs: list[dict[str, Any]]  # What `--json` prints of each. The manual lists the keys.
    setting_keys: list[str]  # The settings to show.
    hidden_keys: list[str]  # These differ too, but may merely follow from the others.
    # For each figure that not all the runs can be compared by, the conditions that differ. A figure
    # is named by its text and its key, as in "valid.perplexity".
    obstacles: dict[str, list[str]] = field(default_factory=dict)


def compare_runs(paths: Sequence[Path], all_settings: bool = False) -> Comparison:
    """Compare run folders or exported files. Raise ConfigError if they are of different kinds.

    With `all_settings`, the derived settings that differ are shown as well.
    """
    runs = open_runs(paths, "compare")
    _refuse_mixed_kinds(runs)
    settings_of_runs = [read_settings(run) for run in runs]
    keys, hidden_keys = find_differences(settings_of_runs)
    if len(runs) == 1:  # Nothing can differ, so say which method it was trained by.
        keys = [key for key in METHOD_KEYS if settings_of_runs[0].get(key)]
    if all_settings:
        keys, hidden_keys = keys + hidden_keys, []

    summaries = []
    for run, settings in zip(runs, settings_of_runs, strict=True):
        shown_settings = {key: settings[key] for key in keys if key in settings}
        summaries.append(_summarise(run, shown_settings))
    comparison = Comparison(summaries, keys, hidden_keys)
    _add_groups(comparison, runs)
    return comparison


def _refuse_mixed_kinds(runs: Sequence[StoredModel]) -> None:
    first, *others = runs
    for other in others:
        if _describe_kind(other) != _describe_kind(first):
            raise ConfigError(
                f"{first.path} holds {_describe_kind(first)} and {other.path} holds "
                f"{_describe_kind(other)}, which have no figure in common. Give "
                f"{command('compare')} runs of one kind."
            )


def _describe_kind(run: StoredModel) -> str:
    """Return a phrase that is the same for just those runs that have the same figures."""
    if run.kind is MIXTURE:
        return LANGUAGE_MODEL.label
    if run.kind is CLASSIFIER and run.report.get("score_range"):
        return "a scorer"
    return run.kind.label


def _summarise(run: StoredModel, settings: dict[str, Any]) -> dict[str, Any]:
    report = run.report
    summary = {
        "run": str(run.path),
        "kind": run.kind.name,
        "finished": bool(report),
        "exported": not isinstance(run, RunFolder),
        "settings": settings,
        **{split: _held_out_figures(run, split) for split in SPLITS},
        **{key: report.get(key) for key in _COST_KEYS},
        "groups": {},
        "config": run.kind.settings_by_section(run.config),
    }
    if not report and isinstance(run, RunFolder):
        summary |= _progress_so_far(run)
    with run.reading(REPORT):
        _check_numbers(summary)
    return summary


def _held_out_figures(run: StoredModel, split: str) -> dict[str, Any] | None:
    if run.kind in (LANGUAGE_MODEL, MIXTURE):
        return reported_figures(run, split)
    return run.report.get(split)


def _progress_so_far(run: RunFolder) -> dict[str, Any]:
    """Return an unfinished run's costs, and the estimates for its best checkpoint."""
    rows = run.metrics()
    if not rows:
        return {}
    progress: dict[str, Any] = {"seconds": rows[-1]["seconds"]}
    if run.kind in (LANGUAGE_MODEL, WORD_VECTORS):
        progress["tokens_trained"] = rows[-1]["tokens"]
    validations = [row for row in rows if "valid_perplexity" in row]
    if validations:
        best = min(validations, key=lambda row: row["valid_perplexity"])
        progress["valid"] = {
            "perplexity": best["valid_perplexity"],
            "log_z_mean": best.get("log_z_mean"),
            "log_z_sd": best.get("log_z_sd"),
        }
    return progress


def _check_numbers(summary: dict[str, Any]) -> None:
    """Raise TypeError if a report has something else in place of a figure."""
    values = [summary[key] for key in _COST_KEYS]
    for split in SPLITS:
        for key in ("perplexity", "bits_per_byte", "log_z_mean", "log_z_sd", *_SKILL_KEYS):
            values.append((summary[split] or {}).get(key))
    if not all(isinstance(value, int | float | None) for value in values):
        raise TypeError("one of its figures is not a number")


def _add_groups(comparison: Comparison, runs: Sequence[StoredModel]) -> None:
    """Number each run's group for each figure that it has, and record what separates groups."""
    conditions_by_figure: dict[str, dict[int, Conditions]] = {}
    for index, (run, summary) in enumerate(zip(runs, comparison.runs, strict=True)):
        for split in filter(summary.get, SPLITS):
            for key, conditions in _conditions_of_figures(run, split).items():
                if summary[split].get(key) is not None:
                    conditions_by_figure.setdefault(f"{split}.{key}", {})[index] = conditions

    for figure, conditions_by_run in conditions_by_figure.items():
        all_conditions = list(conditions_by_run.values())
        groups = comparability.find_groups(all_conditions)
        for index, group in zip(conditions_by_run, groups, strict=True):
            comparison.runs[index]["groups"][figure] = group
        if any(groups):
            comparison.obstacles[figure] = comparability.differing_conditions(all_conditions)


def _conditions_of_figures(run: StoredModel, split: str) -> dict[str, Conditions]:
    """Return the conditions of each figure that such a run may have for a held-out text."""
    if run.kind in (LANGUAGE_MODEL, MIXTURE):
        # `reported_figures` updates an early release's figures, given a report and the text.
        is_updated = bool(run.report) and split in run.splits()
        has_flat_penalty = run.manifest["reports_flat_penalty"] and not is_updated
        conditions = comparability.perplexity_conditions(run, split, has_flat_penalty)
        return {
            "perplexity": conditions,
            "bits_per_byte": comparability.bits_per_byte_conditions(conditions),
        }
    # The other kinds do not keep their held-out examples, so only their number can be checked.
    figures = run.report[split]
    conditions = {
        HELD_OUT_COUNT: figures.get("examples", figures.get("records")),
        TARGET: _prediction_target(run),
    }
    return dict.fromkeys(_SKILL_KEYS, conditions)


def _prediction_target(run: StoredModel) -> object:
    """Return a value that stands for what a classifier, a scorer or text embeddings predict."""
    if run.kind is TEXT_EMBEDDINGS:
        return run.config.embeddings
    if run.report.get("score_range"):
        return run.config.classifier.score
    with run.reading(LABELS):
        return sorted(json.loads(run.read_text(LABELS)))

"""Tables of figures, with a row for each figure and a column for each text or model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Columns = Mapping[str, Mapping[str, float]]  # By its heading, each column's figures.

_COLUMN_WIDTH = 13


class _Row(NamedTuple):
    key: str  # Of the figure, as `--json` prints it.
    label: str
    format: str


_EVALUATION_ROWS = (
    _Row("perplexity", "perplexity", ",.2f"),
    _Row("perplexity_known", "  without OOV", ",.2f"),
    _Row("bits_per_byte", "bits per byte", ".4f"),
    _Row("tokens", "tokens", ","),
    _Row("oov", "  OOV", ","),
    _Row("lines", "lines", ","),
    _Row("log_z_mean", "ln Z, mean", ".3f"),
    _Row("log_z_sd", "  deviation", ".3f"),
)
_CLASSIFIER_ROWS = (
    _Row("examples", "examples", ","),
    _Row("precision_at_1", "precision at 1", ".2%"),
    _Row("recall_at_1", "recall at 1", ".2%"),
    _Row("macro_f1", "macro F1", ".4f"),
    _Row("calibration_error", "calibration error", ".4f"),
)
_SCORER_ROWS = (
    _Row("examples", "examples", ","),
    _Row("spearman", "Spearman correlation", ".4f"),
    _Row("mean_absolute_error", "mean absolute error", ",.4g"),
)


def evaluation_table(columns: Columns) -> str:
    """Return a table of a language model's evaluations."""
    return _table(_EVALUATION_ROWS, columns)


def classifier_table(columns: Columns) -> str:
    """Return a table of a classifier's or a scorer's evaluations."""
    is_scorer = all("spearman" in figures for figures in columns.values())
    return _table(_SCORER_ROWS if is_scorer else _CLASSIFIER_ROWS, columns)


def held_out_columns(report: Mapping[str, Any]) -> Columns:
    """Return a column for each held-out text that a run's report has figures for."""
    return {split: report[split] for split in ("valid", "test") if report.get(split)}


def _table(rows: Sequence[_Row], columns: Columns) -> str:
    """Return the table, which has no line of headings if they are all empty."""
    label_width = max(len(row.label) for row in rows)

    def line(label: str, cells: Sequence[str]) -> str:
        return label.ljust(label_width) + "".join(f" {cell:>{_COLUMN_WIDTH}}" for cell in cells)

    lines = [line("", list(columns))] if any(columns) else []
    for row in rows:
        values = [figures[row.key] for figures in columns.values()]
        cells = ["-" if value is None else format(value, row.format) for value in values]
        lines.append(line(row.label, cells))
    return "\n".join(lines)

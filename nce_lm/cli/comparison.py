"""The table of `nce-lm compare`, and the notes that say how to read it."""

from string import ascii_lowercase
from typing import Any, NamedTuple

from nce_lm.api.comparing import HELD_OUT_COUNT, TARGET, Comparison
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli.grid import Column, format_grid
from nce_lm.config.kinds import CLASSIFIER, MIXTURE, TEXT_EMBEDDINGS, WORD_VECTORS
from nce_lm.training.comparison import comparability
from nce_lm.training.comparison.differences import format_value, short_name

_MISSING = "-"
_MAX_PLAIN_FIGURE = 1e7  # A larger figure, as of a run that diverged, is shown with an exponent.


class _Figure(NamedTuple):
    split: str
    key: str
    heading: str
    format: str


# A column is left out if no run has its figure, so these serve every kind of model.
_FIGURES = (
    _Figure("valid", "perplexity", "perplexity", ",.2f"),
    _Figure("valid", "bits_per_byte", "bits/byte", ".4f"),
    _Figure("test", "perplexity", "perplexity", ",.2f"),
    _Figure("test", "bits_per_byte", "bits/byte", ".4f"),
    _Figure("valid", "examples", "examples", ","),
    _Figure("valid", "records", "records", ","),
    _Figure("valid", "precision_at_1", "precision@1", ".2%"),
    _Figure("valid", "recall_at_1", "recall@1", ".2%"),
    _Figure("valid", "macro_f1", "macro F1", ".4f"),
    _Figure("valid", "calibration_error", "calib. error", ".4f"),
    _Figure("valid", "spearman", "Spearman", ".4f"),
    _Figure("valid", "mean_absolute_error", "abs. error", ",.4g"),
    _Figure("valid", "agreement", "agreement", ".3f"),
)
_COUNT_HEADINGS = {
    "tokens_per_second": ("tokens", "a second"),
    "tokens_trained": ("tokens", "trained"),
    "examples_trained": ("examples", "trained"),
    "records_trained": ("records", "trained"),
}

_DIFFERENT_TEXTS = (
    "The runs were measured on different held-out texts. To compare them all, measure each on one "
    "text with `nce-lm eval -m RUN TEXT`."
)
# What to tell the user about each condition that differs.
_EXPLANATIONS = {
    comparability.TEXT: _DIFFERENT_TEXTS,
    comparability.TEXT_SIZE: _DIFFERENT_TEXTS,
    comparability.TOKENS: "The tokenizers differ, and perplexity is measured per token.",
    comparability.WORDS: "The vocabularies differ, so the runs do not predict the same words.",
    comparability.CASE: "Only some runs lower-case the text, and so do not pay for letter case.",
    comparability.CONTEXT: "The contexts differ: under stream, a model also sees earlier lines.",
    comparability.UNKNOWN_WORDS: (
        "Unknown words do not cost the same in every run. `nce-lm eval -m RUN TEXT` measures "
        "them alike, if all or none of the runs get --no-oov-penalty."
    ),
    HELD_OUT_COUNT: "The runs were measured on different held-out examples.",
    TARGET: "The runs learnt different labels, fields or teachers.",
}
_NOTES_ON_KINDS = {
    WORD_VECTORS.name: "Word vectors have no held-out figure. `nce-lm vectors eval` measures them.",
    CLASSIFIER.name: (
        "These runs do not keep their held-out examples, which may differ. `nce-lm classifier "
        "eval` measures each on a file of your choice."
    ),
    TEXT_EMBEDDINGS.name: (
        "These runs do not keep their held-out records, which may differ. `nce-lm vectors eval` "
        "measures each on a file of your choice."
    ),
}


def comparison_table(comparison: Comparison, max_width: int | None) -> str:
    """Return a table with a row for each run: its settings, its figures and its costs."""
    runs = comparison.runs
    names = Column(("", "run"), [escape_unprintable(run["run"]) for run in runs])
    columns = [_setting_column(runs, key) for key in comparison.setting_keys]
    columns.append(Column(("", "state"), [_describe_state(run) for run in runs]))
    columns += [_figure_column(comparison, figure) for figure in _FIGURES]
    columns.append(Column(("ln Z", "mean ± sd"), [_format_log_z(run) for run in runs], True))
    seconds = [_format_number(run["seconds"], ",.1f") for run in runs]
    columns.append(Column(("", "seconds"), seconds, True))
    for key, heading in _COUNT_HEADINGS.items():
        columns.append(Column(heading, [_format_count(run[key]) for run in runs], True))
    filled_columns = [column for column in columns if set(column.cells) != {_MISSING}]
    return format_grid(names, filled_columns, max_width)


def explain_obstacles(comparison: Comparison) -> list[str]:
    """Return a sentence or two on each reason why some figures cannot be compared."""
    sentences = []
    for conditions in comparison.obstacles.values():
        sentences += [_EXPLANATIONS[condition] for condition in conditions]
    num_with_bits = sum("valid.bits_per_byte" in run["groups"] for run in comparison.runs)
    if sentences and num_with_bits > 1 and "valid.bits_per_byte" not in comparison.obstacles:
        sentences.append("The validation text's bits per byte can be compared between all of them.")
    return list(dict.fromkeys(sentences))


def comparison_notes(comparison: Comparison) -> list[str]:
    """Return the paragraphs that go under the table."""
    runs = comparison.runs
    notes = []
    if comparison.obstacles:
        warning = "In a column with letters, compare only the figures that have the same letter."
        notes.append(" ".join([warning, *explain_obstacles(comparison)]))
    if any(run["valid"] and not run["finished"] for run in runs):
        notes.append("~ marks an estimate for the best checkpoint so far of an unfinished run.")
    if any(run["exported"] for run in runs):
        notes.append(
            "An export's figures, if any, were measured when it was made. Its times are those of "
            "its training."
        )
    if len(runs) == 1:
        return notes
    if runs[0]["kind"] in _NOTES_ON_KINDS:
        notes.append(_NOTES_ON_KINDS[runs[0]["kind"]])
    if comparison.hidden_keys:
        names = ", ".join(map(short_name, comparison.hidden_keys))
        notes.append(f"Settings that usually follow from others differ too (see --all): {names}.")
    elif not comparison.setting_keys:
        notes.append("No setting differs between these runs.")
    return notes


def _setting_column(runs: list[dict[str, Any]], key: str) -> Column:
    all_settings = [run["settings"] for run in runs]
    cells = [format_value(settings.get(key, _MISSING)) for settings in all_settings]
    is_numeric = any(type(settings.get(key)) in (int, float) for settings in all_settings)
    return Column(("", short_name(key)), cells, is_numeric)


def _describe_state(run: dict[str, Any]) -> str:
    if not run["finished"]:
        return "unfinished"
    if run["exported"]:
        return "export"
    return "mixture" if run["kind"] == MIXTURE.name else _MISSING


def _figure_column(comparison: Comparison, figure: _Figure) -> Column:
    name = f"{figure.split}.{figure.key}"
    cells = []
    for run in comparison.runs:
        value = (run[figure.split] or {}).get(figure.key)
        cell = _format_number(value, figure.format)
        if value is not None and not run["finished"]:
            cell = f"~{cell}"
        if value is not None and name in comparison.obstacles:
            cell += f" {_group_letter(run['groups'][name])}"
        cells.append(cell)
    return Column((figure.split, figure.heading), cells, is_numeric=True)


def _group_letter(group: int) -> str:
    """Return "a" to "z" for the first groups, and then "aa", "bb" and so on."""
    repetitions, index = divmod(group, len(ascii_lowercase))
    return ascii_lowercase[index] * (repetitions + 1)


def _format_log_z(run: dict[str, Any]) -> str:
    figures = run["valid"] or {}
    if figures.get("log_z_mean") is None:
        return _MISSING
    mean = _format_number(figures["log_z_mean"], "z.2f")
    deviation = _format_number(figures.get("log_z_sd"), ".2f")
    return f"{mean} ± {deviation}" if run["finished"] else f"~{mean} ± {deviation}"


def _format_number(value: float | None, number_format: str) -> str:
    if value is None:
        return _MISSING
    return format(value, number_format if abs(value) < _MAX_PLAIN_FIGURE else ".2e")


def _format_count(count: float | None) -> str:
    """Return a count to three significant figures, such as "27.5k" or "1.2M"."""
    if count is None:
        return _MISSING
    rounded = float(f"{count:.3g}")
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if rounded >= scale:
            return f"{rounded / scale:g}{suffix}"
    return f"{rounded:g}"

"""Draws the learning curves of several runs in one picture. It needs the `plot` extra."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import command, option
from nce_lm.config.keys import KEYS
from nce_lm.config.kinds import CLASSIFIER, MIXTURE, TEXT_EMBEDDINGS
from nce_lm.io.outputs import OutputFile
from nce_lm.storage.finding import latest_trained
from nce_lm.storage.run_folder import MetricsRow, RunFolder
from nce_lm.training.chart_scales import choose_x_scale, choose_y_scale, limit_perplexity_axis
from nce_lm.training.comparison import comparability
from nce_lm.training.comparison.comparability import Conditions
from nce_lm.training.comparison.differences import describe_settings, label_runs
from nce_lm.training.comparison.opening import open_runs

# This is Okabe and Ito's palette, whose colours the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", ":")
_FEW_POINTS = 50  # A curve with fewer points than this gets a dot on each.
_DOTS_PER_INCH = 120
_PANELS_IN_ROW = 3
_MAX_LOSS_PANELS = 12  # More would make the picture too tall to read.
_SUBTITLE_LENGTH = 44  # in characters on a line

# These sizes are in inches.
_PANEL_WIDTH = 4
_PANEL_HEIGHT = 3.4
_MIN_FIGURE_WIDTH = 7
_LEGEND_ROW_HEIGHT = 0.25

# These are in characters of the legend.
_CHARACTERS_PER_INCH = 11
_LEGEND_HANDLE_LENGTH = 8  # the sample of a line beside a label, and the gaps around it

# The keyword arguments of `Axes.plot` that tell one run's curves from another's.
_Style = dict[str, Any]


class _Curve(NamedTuple):
    """One run, as it is drawn in every panel."""

    run: RunFolder
    rows: Sequence[MetricsRow]
    label: str
    style: _Style


class _Metric(NamedTuple):
    key: str  # in a row of the metrics
    title: str
    deviation_key: str = ""  # If this is given, a band of that width is drawn on each side.


class _Panel(NamedTuple):
    metric: _Metric
    curves: list[_Curve]
    subtitle: str = ""  # what sets it apart from the metric's other panels


_PERPLEXITY = _Metric("valid_perplexity", "Held-out perplexity (estimated)")
_LOG_Z = _Metric("log_z_mean", "ln Z, mean ± deviation", "log_z_sd")
_LOSS = _Metric("loss", "Training loss")


def plot(paths: Sequence[Path], x_key: str, out: Path, overwrite: bool = False) -> None:
    """Draw the curves of those runs or, if there are none, of the run that trained last.

    `x_key` is the metric for the horizontal axis, such as "seconds". `out` is a .png or an .svg.
    """
    image_format = out.suffix.lower().removeprefix(".")
    if image_format not in ("png", "svg"):
        raise ConfigError(f"{option('--out', str(out))}: the name must end in .png or .svg.")
    runs = []
    run_files = []
    for run in open_runs(paths or [latest_trained()], "plot"):
        if not isinstance(run, RunFolder):
            raise NceLmError(f"{run.path} is an exported model, and has no metrics. Name its run.")
        runs.append(run)
        run_files += run.files()

    # A run's name is plain text, even if it has dollar signs. An SVG keeps it as text too.
    as_text = rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"})
    fonts = _choose_fonts("".join(label_runs(runs)), warns_of_missing=image_format == "png")
    with as_text, rc_context({"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = draw_curves(runs, x_key)
        with OutputFile(out, "chart", run_files, overwrite).writing() as draft:
            figure.savefig(draft, format=image_format, dpi=_DOTS_PER_INCH)
    log.info(f"Wrote {out}")


def draw_curves(runs: Sequence[RunFolder], x_key: str) -> Figure:
    """Return a figure with a panel for each metric and each group of runs that it can compare."""
    labels = label_runs(runs)
    curves = []
    for index, (run, label) in enumerate(zip(runs, labels, strict=True)):
        curves.append(_Curve(run, _read_metrics(run), label, _style(index)))
    panels = _choose_panels(curves)

    # Four panels look better as a square than as a row of three and a row of one.
    num_columns = 2 if len(panels) == 4 else min(len(panels), _PANELS_IN_ROW)
    num_rows = math.ceil(len(panels) / num_columns)
    width = max(_PANEL_WIDTH * num_columns, _MIN_FIGURE_WIDTH)
    legend_columns = _count_legend_columns(labels, width)
    legend_height = _LEGEND_ROW_HEIGHT * (math.ceil(len(runs) / legend_columns) + 1)
    figure = Figure((width, _PANEL_HEIGHT * num_rows + legend_height), layout="constrained")
    for number, panel in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(num_rows, num_columns, number), panel, x_key)
    if any(panel.subtitle for panel in panels):
        figure.suptitle("Compare curves only within a panel: each has its own measure.")
    _add_legend(figure, labels, [curve.style for curve in curves], legend_columns)
    return figure


def _read_metrics(run: RunFolder) -> list[MetricsRow]:
    if run.kind in (CLASSIFIER, MIXTURE, TEXT_EMBEDDINGS):
        raise NceLmError(
            f"{run.path} holds {run.kind.label}, and so has no metrics to draw. "
            f"{command('compare')} shows its figures."
        )
    rows = run.metrics()
    if not rows:
        raise NceLmError(f"{run.path} has no metrics yet. Wait until it has trained a bit.")
    return rows


def _choose_panels(curves: list[_Curve]) -> list[_Panel]:
    validated = _curves_with(_PERPLEXITY, curves)
    conditions = []
    for curve in validated:
        has_flat_penalty = curve.run.manifest["reports_flat_penalty"]
        conditions.append(comparability.perplexity_conditions(curve.run, "valid", has_flat_penalty))
    panels = _split_into_panels(_PERPLEXITY, validated, conditions)
    if with_log_z := _curves_with(_LOG_Z, curves):
        panels.append(_Panel(_LOG_Z, with_log_z))

    conditions = [comparability.loss_conditions(curve.run) for curve in curves]
    loss_panels = _split_into_panels(_LOSS, curves, conditions)
    if panels and len(loss_panels) > _MAX_LOSS_PANELS:
        log.warning(
            f"the runs have {len(loss_panels)} different losses, which are left out. Name at most "
            f"{_MAX_LOSS_PANELS} runs to see them."
        )
        return panels
    return panels + loss_panels


def _curves_with(metric: _Metric, curves: list[_Curve]) -> list[_Curve]:
    return [curve for curve in curves if any(metric.key in row for row in curve.rows)]


def _split_into_panels(
    metric: _Metric, curves: list[_Curve], conditions: list[Conditions]
) -> list[_Panel]:
    """Return a panel for each group of the curves whose conditions agree."""
    groups = comparability.find_groups(conditions)
    differing = comparability.differing_conditions(conditions)
    panels: list[_Panel] = []
    for curve, curve_conditions, group in zip(curves, conditions, groups, strict=True):
        if group == len(panels):
            panels.append(_Panel(metric, [], _describe_group(curve_conditions, differing)))
        panels[group].curves.append(curve)
    return panels


def _describe_group(conditions: Conditions, differing: list[str]) -> str:
    """Return a phrase such as "noise=uniform, k=5" or "split by tokenizer, vocabulary"."""
    phrases = [describe_settings(dict(conditions), [key for key in KEYS if key in differing])]
    others = [name for name in differing if name not in KEYS]
    if comparability.TEXT in others and comparability.TEXT_SIZE in others:
        others.remove(comparability.TEXT_SIZE)
    if others:
        phrases.append(f"split by {', '.join(others)}")
    return "; ".join(filter(None, phrases))


def _style(run_index: int) -> _Style:
    """Go through the colours with a solid line, and then again with each other style of line."""
    repetition, colour_index = divmod(run_index, len(_COLOURS))
    line_style = _LINE_STYLES[repetition % len(_LINE_STYLES)]
    return {"color": _COLOURS[colour_index], "linestyle": line_style}


def _count_legend_columns(labels: list[str], figure_width: float) -> int:
    column_length = max(map(len, labels)) + _LEGEND_HANDLE_LENGTH
    columns_that_fit = int(_CHARACTERS_PER_INCH * figure_width / column_length)
    return min(len(labels), max(columns_that_fit, 1))


def _draw_panel(axes: Axes, panel: _Panel, x_key: str) -> None:
    lines = [_draw_curve(axes, panel.metric, curve, x_key) for curve in panel.curves]
    axes.set_title(panel.metric.title)
    if panel.subtitle:
        subtitle = textwrap.fill(panel.subtitle, _SUBTITLE_LENGTH)
        axes.set_title(f"{panel.metric.title}\n{subtitle}", fontsize="medium")
    axes.set_xlabel(x_key)
    axes.grid(alpha=0.3)
    choose_x_scale(axes, lines, x_key)
    if panel.metric is _PERPLEXITY:
        limit_perplexity_axis(axes, lines)
    else:
        choose_y_scale(axes, lines)


def _draw_curve(axes: Axes, metric: _Metric, curve: _Curve, x_key: str) -> Line2D:
    rows = [row for row in curve.rows if metric.key in row]
    x = np.array([row[x_key] for row in rows])
    y = np.array([row[metric.key] for row in rows])
    marker = "." if len(rows) < _FEW_POINTS else ""
    (line,) = axes.plot(x, y, marker=marker, label=curve.label, **curve.style)
    if metric.deviation_key:
        deviation = np.array([row.get(metric.deviation_key, 0) for row in rows])
        colour = curve.style["color"]
        axes.fill_between(x, y - deviation, y + deviation, color=colour, alpha=0.12, lw=0)
    return line


def _add_legend(figure: Figure, labels: list[str], styles: list[_Style], columns: int) -> None:
    # A legend would leave out a label that starts with an underscore, so the labels are set later.
    handles = [Line2D([], [], **style) for style in styles]
    placeholders = ["-"] * len(labels)
    legend = figure.legend(handles, placeholders, loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _choose_fonts(text: str, warns_of_missing: bool) -> list[str]:
    """Return matplotlib's own font, and any others on the machine that the text needs."""
    families = []
    missing = set(map(ord, text))
    installed = font_manager.fontManager.ttflist
    for font in sorted(installed, key=lambda font: (font.name != "DejaVu Sans", font.fname)):
        # Last Resort claims every character, but draws only a box for it.
        if not missing or font.style != "normal" or "Last Resort" in font.name:
            continue
        with suppress(OSError, RuntimeError):
            covered = missing & font_manager.get_font(font.fname).get_charmap().keys()
            if covered:
                families.append(font.name)
                missing -= covered
    if missing and warns_of_missing:
        log.warning(
            f"no font on this machine has {chr(min(missing))!r}, so the legend shows a box for it. "
            "Draw an .svg, which leaves the fonts to its viewer."
        )
    return [*families, "sans-serif"]

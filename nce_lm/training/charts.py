"""Draws the learning curves of several runs in one picture. It needs the `plot` extra."""

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from nce_lm.base.errors import ConfigError, NceLmError, log
from nce_lm.base.names import option
from nce_lm.base.strings import escape_unprintable
from nce_lm.io.outputs import OutputFile
from nce_lm.storage.finding import find_stored, latest_trained
from nce_lm.storage.run_folder import MetricsRow, RunFolder

# This is Okabe and Ito's palette, whose colours the colour-blind can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LINE_STYLES = ("-", "--", ":")
_FEW_POINTS = 50  # A curve with fewer points than this gets a dot on each.
_DOTS_PER_INCH = 120

# These sizes are in inches.
_PANEL_WIDTH = 4
_PANEL_HEIGHT = 3.8
_MIN_FIGURE_WIDTH = 7
_LEGEND_ROW_HEIGHT = 0.25

# These are in characters of the legend.
_MAX_LABEL_LENGTH = 70
_CHARACTERS_PER_INCH = 11
_LEGEND_HANDLE_LENGTH = 8  # the sample of a line beside a label, and the gaps around it

# The keyword arguments of `Axes.plot` that tell one run's curves from another's.
_Style = dict[str, Any]


class _Panel(NamedTuple):
    key: str  # in a row of the metrics
    title: str
    deviation_key: str = ""  # If this is given, a band of that width is drawn on each side.


_PANELS = (
    _Panel("valid_perplexity", "Held-out perplexity (estimated)"),
    _Panel("loss", "Training loss"),
    _Panel("log_z_mean", "ln Z, mean ± deviation", "log_z_sd"),
)


def plot(paths: Sequence[Path], x_key: str, out: Path, overwrite: bool = False) -> None:
    """Draw the curves of those runs or, if there are none, of the run that trained last.

    `x_key` is the metric for the horizontal axis, such as "seconds". `out` is a .png or an .svg.
    """
    image_format = out.suffix.lower().removeprefix(".")
    if image_format not in ("png", "svg"):
        raise ConfigError(f"{option('--out', str(out))}: the name must end in .png or .svg.")
    curves = {}
    run_files = []
    for path in paths or [latest_trained()]:
        run = _open_run(path)
        run_files += run.files()
        rows = run.metrics()
        if not rows:
            raise NceLmError(f"{path} has no metrics yet. Wait until it has trained a bit.")
        curves[escape_unprintable(str(path))] = rows

    # A run's name is plain text, even if it has dollar signs. An SVG keeps it as text too.
    as_text = rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"})
    fonts = _choose_fonts("".join(curves), warns_of_missing=image_format == "png")
    with as_text, rc_context({"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = draw_curves(curves, x_key)
        with OutputFile(out, "chart", run_files, overwrite).writing() as draft:
            figure.savefig(draft, format=image_format, dpi=_DOTS_PER_INCH)
    log.info(f"Wrote {out}")


def draw_curves(runs: Mapping[str, Sequence[MetricsRow]], x_key: str) -> Figure:
    """Return a figure with a panel for each metric. `runs` has each run's rows, by its name."""
    metrics_present: set[str] = set()
    for rows in runs.values():
        metrics_present.update(*rows)
    panels = [panel for panel in _PANELS if panel.key in metrics_present]
    labels = [_shorten(name) for name in runs]
    styles = [_style(index) for index in range(len(runs))]

    width = max(_PANEL_WIDTH * len(panels), _MIN_FIGURE_WIDTH)
    legend_columns = _count_legend_columns(labels, width)
    height = _PANEL_HEIGHT + _LEGEND_ROW_HEIGHT * math.ceil(len(runs) / legend_columns)
    figure = Figure((width, height), layout="constrained")

    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, panel in zip(all_axes, panels, strict=True):
        for rows, style in zip(runs.values(), styles, strict=True):
            _draw_curve(axes, panel, rows, x_key, style)
        _label_axes(axes, panel.title, x_key)
    _add_legend(figure, labels, styles, legend_columns)
    return figure


def _open_run(path: Path) -> RunFolder:
    run = find_stored(path, flag="plot", needs_weights=False)
    if not isinstance(run, RunFolder):
        raise NceLmError(f"{run.path} is an exported model, and has no metrics. Name its run.")
    return run


def _shorten(name: str) -> str:
    """Keep the end of a long path, which is the part that tells runs apart."""
    return name if len(name) <= _MAX_LABEL_LENGTH else "…" + name[-_MAX_LABEL_LENGTH:]


def _style(run_index: int) -> _Style:
    """Go through the colours with a solid line, and then again with each other style of line."""
    repetition, colour_index = divmod(run_index, len(_COLOURS))
    line_style = _LINE_STYLES[repetition % len(_LINE_STYLES)]
    return {"color": _COLOURS[colour_index], "linestyle": line_style}


def _count_legend_columns(labels: list[str], figure_width: float) -> int:
    column_length = max(map(len, labels)) + _LEGEND_HANDLE_LENGTH
    columns_that_fit = int(_CHARACTERS_PER_INCH * figure_width / column_length)
    return min(len(labels), max(columns_that_fit, 1))


def _draw_curve(
    axes: Axes, panel: _Panel, rows: Sequence[MetricsRow], x_key: str, style: _Style
) -> None:
    rows = [row for row in rows if panel.key in row]
    x = np.array([row[x_key] for row in rows])
    y = np.array([row[panel.key] for row in rows])
    axes.plot(x, y, marker="." if len(rows) < _FEW_POINTS else "", **style)
    if panel.deviation_key:
        deviation = np.array([row.get(panel.deviation_key, 0) for row in rows])
        axes.fill_between(x, y - deviation, y + deviation, color=style["color"], alpha=0.12, lw=0)


def _label_axes(axes: Axes, title: str, x_key: str) -> None:
    axes.set(title=title, xlabel=x_key, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_key == "tokens" else "{x:,g}")
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.grid(alpha=0.3)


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

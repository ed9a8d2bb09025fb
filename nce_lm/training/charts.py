"""Learning curves, of several runs on one picture."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import cycle, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from nce_lm.base.errors import ConfigError, NceLmError, log, printable
from nce_lm.io.outputs import Target
from nce_lm.storage.finding import find_stored, latest_trained
from nce_lm.storage.run_folder import MetricsRow, RunFolder

# Okabe and Ito's, which the colour-blind can tell apart.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_LONGEST_LABEL = 70


class _Panel(NamedTuple):
    key: str
    title: str
    spread: str = ""  # the key of its deviation


_PANELS = (
    _Panel("valid_perplexity", "Held-out perplexity (estimated)"),
    _Panel("loss", "Training loss"),
    _Panel("log_z_mean", "ln Z, mean ± deviation", "log_z_sd"),
)


def plot(paths: Sequence[Path], against: str, out: Path, overwrite: bool = False) -> None:
    """`against` is a key of the metrics. With no paths, it draws the run that trained last."""
    if out.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"--out {out}: the name must end in .png or .svg.")
    curves, files = {}, list[Path]()
    for path in paths or [latest_trained()]:
        run = find_stored(path, flag="plot", needs_weights=False)
        if not isinstance(run, RunFolder):
            raise NceLmError(f"{run.path} is an exported model, and has no metrics. Name its run.")
        files += run.files()
        if not (rows := run.metrics()):
            raise NceLmError(f"{path} has no metrics yet. Wait until it has trained a bit.")
        curves[printable(str(path))] = rows
    fonts = _fonts_for("".join(curves), must_draw=out.suffix.lower() != ".svg")
    as_text = rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"})
    with as_text, rc_context({"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = draw_curves(curves, against)
        with Target(out, "chart", files, overwrite).writing() as draft:
            figure.savefig(draft, format=out.suffix[1:].lower(), dpi=120)
    log.info(f"Wrote {out}")


def draw_curves(runs: Mapping[str, Sequence[MetricsRow]], against: str) -> Figure:
    """A panel for each figure that any of the runs has. They are metrics, by label."""
    keys = {key for rows in runs.values() for row in rows for key in row}
    panels = [panel for panel in _PANELS if panel.key in keys]
    labels = [x if len(x) <= _LONGEST_LABEL else "…" + x[-_LONGEST_LABEL:] for x in runs]
    width = max(4 * len(panels), 7)
    columns = min(len(runs), max(int(11 * width / (max(map(len, labels)) + 8)), 1))
    figure = Figure((width, 3.8 + 0.25 * -(-len(runs) // columns)), layout="constrained")
    looks = cycle(product(("-", "--", ":"), _COLOURS))
    styles: list[dict[str, Any]] = [
        {"color": colour, "linestyle": line} for _, (line, colour) in zip(runs, looks, strict=False)
    ]
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for rows, style in zip(runs.values(), styles, strict=True):
            _draw(axes, panel, [row for row in rows if panel.key in row], against, style)
        axes.set(title=panel.title, xlabel=against, xlim=(0, None))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if against == "tokens" else "{x:,g}")
        axes.xaxis.set_major_locator(MaxNLocator(6))
        axes.grid(alpha=0.3)
    handles = [Line2D([], [], **style) for style in styles]
    legend = figure.legend(handles, ["-"] * len(runs), loc="outside lower center", ncols=columns)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # a legend would leave out one that starts with an underscore
    return figure


def _draw(
    axes: Axes, panel: _Panel, rows: list[MetricsRow], against: str, style: dict[str, Any]
) -> None:
    x, y = (np.array([row[key] for row in rows]) for key in (against, panel.key))
    axes.plot(x, y, marker="." if len(rows) < 50 else "", **style)
    if panel.spread:
        deviation = np.array([row.get(panel.spread, 0) for row in rows])
        axes.fill_between(x, y - deviation, y + deviation, color=style["color"], alpha=0.12, lw=0)


def _fonts_for(text: str, must_draw: bool) -> list[str]:
    """matplotlib's own font, and any others on the machine that the text needs."""
    families, missing = list[str](), set(map(ord, text))
    fonts = font_manager.fontManager.ttflist
    for font in sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.fname)):
        if missing and font.style == "normal" and "Last Resort" not in font.name:
            with suppress(OSError, RuntimeError):
                if found := missing & font_manager.get_font(font.fname).get_charmap().keys():
                    families.append(font.name)
                    missing -= found
    if missing and must_draw:
        log.warning(
            f"no font on this machine has {chr(min(missing))!r}, so the legend shows a box for it. "
            "Draw an .svg, which leaves the fonts to its viewer."
        )
    return [*families, "sans-serif"]

"""Draw pictures into runs/benchmark.

Each corpus's results are kept there as JSON, so a picture with panels shows every corpus that has
been measured so far, and not only this run's.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.harness import Bench

_FOLDER = Path("runs/benchmark")
_MARKERS_AND_COLOURS = [("o", "#0072B2"), ("s", "#D55E00"), ("^", "#009E73"), ("D", "#CC79A7")]
_MODEL_MARKER_AREA = 130  # square points
_MAX_RATIO_FOR_DENSE_TICKS = 200  # between the two ends of a logarithmic axis


class Point(NamedTuple):
    cost: float  # seconds or megabytes
    perplexity: float


class ScoringModel(NamedTuple):
    """A model as `plot_quality_against_speed` draws it."""

    name: str
    details: str  # a line that stands under the name
    bits_per_byte: float
    megabytes_per_second: float
    is_peer: bool


def plot_quality_against_speed(section: str, bench: Bench, models: list[ScoringModel]) -> None:
    """Draw a labelled point for each model of this corpus, in a picture that suits the README."""
    record_results(section, bench, models)
    corpus_name = _name_corpus(bench)
    figure = draw_quality_against_speed(corpus_name, models)
    picture = _FOLDER / f"{section}-{corpus_name}.png"
    figure.savefig(picture)
    print(f"Drew {picture}")


def draw_quality_against_speed(corpus_name: str, models: list[ScoringModel]) -> Figure:
    figure = Figure((7.6, 3.9), dpi=150, layout="constrained")
    panel = figure.subplots()
    for model in models:
        _draw_labelled_model(panel, model)
    panel.set_title(
        f"Quality against scoring speed, on {corpus_name}", loc="left", size=13, parse_math=False
    )
    panel.set_xlabel("MB of raw text scored a second, on one core (faster →)", size=11)
    panel.set_ylabel("bits per byte (← better)", size=11)
    _use_log_x_axis(panel)
    panel.margins(x=0.27, y=0.36)  # This leaves room for the labels.
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_labelled_model(panel: Axes, model: ScoringModel) -> None:
    """Draw a point, with the model's name above it and its figures below it."""
    marker, colour = _MARKERS_AND_COLOURS[1 if model.is_peer else 0]
    point = (model.megabytes_per_second, model.bits_per_byte)
    panel.scatter(*point, s=_MODEL_MARKER_AREA, marker=marker, color=colour, zorder=3)
    label = partial(panel.annotate, xy=point, textcoords="offset points", ha="center")
    label(model.name, xytext=(0, 9), va="bottom", size=11.5, weight="bold", color=colour)
    figures = f"{model.bits_per_byte:.3f} bits, {model.megabytes_per_second:.1f} MB/s"
    label(f"{figures}\n{model.details}", xytext=(0, -10), va="top", size=10)


def plot_perplexity_against_cost(
    section: str, bench: Bench, series: dict[str, list[Point]], cost_label: str
) -> None:
    """Draw a line for each named series, in a panel for each corpus."""
    series_by_corpus = record_results(section, bench, series)
    num_panels = len(series_by_corpus)
    figure = Figure((max(4.2 * num_panels, 6), 3.8), dpi=100, layout="constrained")
    panels = figure.subplots(1, num_panels, squeeze=False)[0]
    for panel, (corpus, corpus_series) in zip(panels, series_by_corpus.items(), strict=True):
        _draw_panel(panel, corpus, corpus_series, cost_label)
    save_figure(section, figure)


def record_results(section: str, bench: Bench, results: object) -> dict[str, Any]:
    """Save this corpus's results as JSON, and return those of every corpus by its name."""
    folder = _FOLDER / section
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{_name_corpus(bench)}.json").write_text(json.dumps(results))
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def save_figure(section: str, figure: Figure) -> None:
    picture = _FOLDER / f"{section}.png"
    figure.savefig(picture)
    print(f"Drew {picture}, with every corpus that has figures in {_FOLDER / section}")


def _name_corpus(bench: Bench) -> str:
    return bench.train.resolve().parent.name


def _draw_panel(
    panel: Axes, title: str, series: dict[str, list[list[float]]], cost_label: str
) -> None:
    """Draw one corpus's series, whose points are [cost, perplexity] as JSON gave them back."""
    for (name, points), (marker, colour) in zip(series.items(), _MARKERS_AND_COLOURS, strict=False):
        costs = [cost for cost, _ in sorted(points)]
        perplexities = [perplexity for _, perplexity in sorted(points)]
        panel.plot(costs, perplexities, marker=marker, color=colour, label=name)
        if len(points) == 1:  # A level line shows where the other series reach this one.
            panel.axhline(perplexities[0], color=colour, linestyle=":", linewidth=1)
    panel.set_title(title, parse_math=False)
    panel.set(xlabel=cost_label, ylabel="test perplexity")
    _use_log_x_axis(panel)
    panel.grid(alpha=0.3)
    panel.legend()


def _use_log_x_axis(panel: Axes) -> None:
    """Make the horizontal axis logarithmic, with plain numbers at its ticks."""
    panel.set_xscale("log")
    min_cost, max_cost = panel.get_xlim()
    is_narrow = max_cost < _MAX_RATIO_FOR_DENSE_TICKS * min_cost
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
    panel.xaxis.set_major_formatter("{x:,g}")
    panel.minorticks_off()

"""Draw pictures into runs/benchmark.

Each corpus's results are kept there as JSON, so a picture shows every corpus that has been
measured so far, and not only this run's.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.harness import Bench

_FOLDER = Path("runs/benchmark")
_MARKERS_AND_COLOURS = [("o", "#0072B2"), ("s", "#D55E00"), ("^", "#009E73"), ("D", "#CC79A7")]
_MAX_RATIO_FOR_DENSE_TICKS = 200  # between the two ends of a logarithmic axis


class Point(NamedTuple):
    cost: float  # seconds or megabytes
    perplexity: float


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
    corpus_name = bench.train.resolve().parent.name
    (folder / f"{corpus_name}.json").write_text(json.dumps(results))
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def save_figure(section: str, figure: Figure) -> None:
    picture = _FOLDER / f"{section}.png"
    figure.savefig(picture)
    print(f"Drew {picture}, with every corpus that has figures in {_FOLDER / section}")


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
    panel.set(xscale="log", xlabel=cost_label, ylabel="test perplexity")
    min_cost, max_cost = panel.get_xlim()
    is_narrow = max_cost < _MAX_RATIO_FOR_DENSE_TICKS * min_cost
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
    panel.xaxis.set_major_formatter("{x:,g}")
    panel.minorticks_off()
    panel.grid(alpha=0.3)
    panel.legend()

"""Perplexity against a cost, with a panel for each corpus that has been measured."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.harness import Bench

FOLDER = Path("runs/benchmark")

Point = tuple[float, float]  # a cost and a perplexity

_STYLES = ("o", "#0072B2"), ("s", "#D55E00"), ("^", "#009E73"), ("D", "#CC79A7")


def draw(section: str, bench: Bench, series: dict[str, list[Point]], cost: str) -> None:
    corpora = with_earlier(section, bench, series)
    figure = Figure((max(4.2 * len(corpora), 6), 3.8), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(corpora), squeeze=False)[0]
    for axes, (corpus, measured) in zip(panels, corpora.items(), strict=True):
        for (name, points), (marker, colour) in zip(measured.items(), _STYLES, strict=False):
            axes.plot(*zip(*sorted(points), strict=True), marker=marker, color=colour, label=name)
            if len(points) == 1:
                axes.axhline(points[0][1], color=colour, linestyle=":", linewidth=1)
        axes.set_title(corpus, parse_math=False)
        axes.set(xscale="log", xlabel=cost, ylabel="test perplexity")
        least, most = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if most < 200 * least else (1,)))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
    save(section, figure)


def with_earlier(section: str, bench: Bench, figures: object) -> dict[str, Any]:
    """Keeps this corpus's figures, and returns those of every corpus."""
    (folder := FOLDER / section).mkdir(parents=True, exist_ok=True)
    (folder / f"{bench.train.resolve().parent.name}.json").write_text(json.dumps(figures))
    return {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}


def save(section: str, figure: Figure) -> None:
    figure.savefig(picture := FOLDER / f"{section}.png")
    print(f"Drew {picture}, with every corpus that has figures in {FOLDER / section}")

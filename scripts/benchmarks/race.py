"""test perplexity against the time from raw text to a saved model, beside the peers"""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks import kenlm, quality
from benchmarks.harness import Bench, Trained, show
from benchmarks.pytorch_nce import published_result

FOLDER = Path("runs/benchmark")

_REPEATED_UNDER = 120  # seconds
_PEER_MARKERS = {"KenLM 5-gram": ("s", "#D55E00"), "Pytorch-NCE": ("^", "#009E73")}

Point = tuple[float, float]  # seconds and perplexity


def run(bench: Bench) -> None:
    peers = {"KenLM 5-gram": _kenlm(bench), "Pytorch-NCE": published_result(bench)}
    ours = []
    for limit in bench.times:
        repeats = len(bench.seeds) if limit < _REPEATED_UNDER else 1
        options = "--time", f"{limit:g}s"
        runs = [bench.train_model(*options, "--seed", seed) for seed in range(repeats)]
        ours.append(_median(" ".join(options), runs))
    ours.append(_median(quality.budget(bench), [quality.default_model(bench)]))
    peers = {name: point for name, point in peers.items() if point}
    for name, (seconds, perplexity) in peers.items():
        soonest = min((time for time, ours in ours if ours <= perplexity), default=None)
        share = f"by {soonest:.0f} s, {seconds / soonest:.1f}x as fast" if soonest else "never"
        show(name, f"test {perplexity:.1f} in {seconds:,.0f} s; nce-lm is there {share}")
    FOLDER.mkdir(parents=True, exist_ok=True)
    figures = {"nce-lm": sorted(ours), "peers": peers}
    (FOLDER / f"{bench.train.resolve().parent.name}.json").write_text(json.dumps(figures))
    corpora = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
    draw(corpora).savefig(FOLDER / "race.png")
    print(f"Drew {FOLDER / 'race.png'}, with every corpus that has figures in {FOLDER}")


def draw(corpora: dict[str, Any]) -> Figure:
    figure = Figure((5 * len(corpora), 3.8), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(corpora), squeeze=False)[0]
    for axes, (corpus, figures) in zip(panels, corpora.items(), strict=True):
        axes.plot(*zip(*figures["nce-lm"], strict=True), "o-", color="#0072B2", label="nce-lm")
        for name, (seconds, perplexity) in figures["peers"].items():
            marker, colour = _PEER_MARKERS[name]
            axes.plot(seconds, perplexity, marker, color=colour, label=name, markersize=8)
            axes.axhline(perplexity, color=colour, linestyle=":", linewidth=1)
        axes.set_title(corpus, parse_math=False)
        axes.set(xscale="log", xlabel="seconds, from raw text to a saved model")
        axes.set(ylabel="test perplexity")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def _kenlm(bench: Bench) -> Point | None:
    if not kenlm.is_installed():
        show("KenLM 5-gram", kenlm.MISSING)
        return None
    peer = quality.peer_model(bench)
    times = [peer.seconds]
    if peer.seconds < _REPEATED_UNDER:
        times += [kenlm.KenLm(bench.train, bench.scratch).seconds for _ in bench.seeds[1:]]
    show("KenLM 5-gram", f"valid {peer.perplexity(bench.valid):.1f}, in {_each(times)} s")
    return statistics.median(times), peer.perplexity(bench.test)


def _median(label: str, runs: list[Trained]) -> Point:
    runs = sorted(runs, key=lambda run: run.report["test"]["perplexity"])
    perplexities = [run.report["test"]["perplexity"] for run in runs]
    spread = f"; test {_each(perplexities)}" if len(runs) > 1 else ""
    show(f"nce-lm {label}", quality.describe(runs[len(runs) // 2]) + spread)
    return statistics.median(run.report["seconds"] for run in runs), statistics.median(perplexities)


def _each(values: list[float]) -> str:
    return " / ".join(f"{value:.1f}" for value in values)

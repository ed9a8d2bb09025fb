"""Whether one model can beat KenLM's 5-gram on four axes at once.

A `fast` model is trained under the first of --times, and exported. That one file is then compared
on perplexity, the time to make it, its size and its scoring speed, each against a target ratio.
The results are also drawn as bars.
"""

from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import models, pictures, scoring_speed
from benchmarks.commands import NCE_LM, run_for_json, time_command
from benchmarks.harness import Bench, parse_time_limit
from benchmarks.peers import kenlm
from benchmarks.report import show
from benchmarks.timing import measure_in_turns

TITLE = "one exported `fast` model against KenLM's 5-gram: perplexity, time, size and speed at once"

Results = dict[str, list[float]]  # by axis: our value, and then KenLM's


class Axis(NamedTuple):
    title: str
    value_format: str
    target_ratio: float  # of our value to KenLM's
    higher_is_better: bool = False

    def meets_target(self, ratio: float) -> bool:
        return ratio > self.target_ratio if self.higher_is_better else ratio <= self.target_ratio


_AXES = {
    "perplexity": Axis("test perplexity", "{:.1f}", target_ratio=0.85),
    "seconds": Axis("raw text to the file", "{:.0f} s", target_ratio=0.5),
    "megabytes": Axis("size, against its quantised trie", "{:.0f} MB", target_ratio=1),
    "speed": Axis("tokens scored a second", "{:.1f} M", target_ratio=1, higher_is_better=True),
}
_COLOURS = {"nce-lm": "#0072B2", "KenLM 5-gram": "#D55E00"}  # in the order of `Results`


def run(bench: Bench) -> None:
    if not kenlm.is_installed():
        show("KenLM 5-gram", kenlm.MISSING_MESSAGE)
        return
    results = _measure(bench)
    for name, (ours, theirs) in results.items():
        axis = _AXES[name]
        ratio = ours / theirs
        values = f"{axis.value_format.format(ours)} against {axis.value_format.format(theirs)}"
        verdict = "within" if axis.meets_target(ratio) else "short of"
        show(name, f"{values}: {ratio:.2f}x, {verdict} {axis.target_ratio}x")
    pictures.save_figure("axes", _draw(pictures.record_results("axes", bench, results)))


def _measure(bench: Bench) -> Results:
    peer = models.kenlm_model(bench)
    limit = f"{parse_time_limit(bench.time_limit, peer.seconds)}s"
    folder = bench.use_empty_cache() / "run"
    file = bench.scratch / "fast.ncelm"
    train = [*NCE_LM, "train", bench.train, "--min-count", 1, "--out", folder]
    train_seconds = time_command([*train, "--config", "fast", "--time", limit])
    export_seconds = time_command([*NCE_LM, "export", "-m", folder, "--out", file])
    show(
        f"--config fast --time {limit}",
        f"train {train_seconds:.1f} s, export {export_seconds:.1f} s",
    )
    perplexity = run_for_json([*NCE_LM, "eval", "-m", file, bench.test])["perplexity"]

    lines = scoring_speed.read_lines_to_score(bench)
    measurements = [
        scoring_speed.make_speed_measurement(bench, [*NCE_LM, "score", "-m", file], lines),
        scoring_speed.make_speed_measurement(bench, peer.scoring_command, lines),
    ]
    our_speed, peer_speed = measure_in_turns(measurements, scoring_speed.NUM_ROUNDS)
    return {
        "perplexity": [perplexity, peer.perplexity(bench.test)],
        "seconds": [train_seconds + export_seconds, peer.seconds],
        "megabytes": [file.stat().st_size / 1e6, peer.quantised_trie_bytes / 1e6],
        "speed": [our_speed / 1e6, peer_speed / 1e6],
    }


def _draw(results_by_corpus: dict[str, Results]) -> Figure:
    """Draw a panel for each axis, with a pair of bars for each corpus."""
    figure = Figure((11, 1.3 + 0.75 * len(results_by_corpus)), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(_AXES), sharey=True)
    for panel, (name, axis) in zip(panels, _AXES.items(), strict=True):
        pairs = {corpus: results[name] for corpus, results in results_by_corpus.items()}
        _draw_panel(panel, axis, pairs)
    handles, labels = panels[-1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _draw_panel(panel: Axes, axis: Axis, pairs_by_corpus: dict[str, list[float]]) -> None:
    """Draw each bar relative to KenLM's, so that corpora of any size fit on one scale."""
    rows = range(len(pairs_by_corpus))
    peer_values = [theirs for _, theirs in pairs_by_corpus.values()]
    for index, (name, colour) in enumerate(_COLOURS.items()):
        values = [pair[index] for pair in pairs_by_corpus.values()]
        lengths = [value / theirs for value, theirs in zip(values, peer_values, strict=True)]
        positions = [row + 0.38 * index - 0.19 for row in rows]
        bars = panel.barh(positions, lengths, height=0.36, color=colour, label=name)
        panel.bar_label(bars, [axis.value_format.format(value) for value in values], padding=3)
    direction = "higher" if axis.higher_is_better else "lower"
    panel.set_title(f"{axis.title}\n({direction} is better)", fontsize=11)
    panel.set(xticks=[], xlim=(0, 1.3 * panel.get_xlim()[1]), ylim=(len(rows) - 0.5, -0.5))
    panel.set_yticks(rows, pairs_by_corpus, parse_math=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)

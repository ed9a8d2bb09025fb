"""one exported `fast` model against KenLM's 5-gram: perplexity, time, size and speed at once"""

import json
import os
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import kenlm, pictures, quality, scoring
from benchmarks.harness import NCE_LM, Bench, execute, limit_of, seconds_of, show

# Each axis's title, how its figures are written, and the ratio to KenLM's that is aimed at.
_AXES = {
    "perplexity": ("test perplexity\n(lower is better)", "{:.1f}", 0.85),
    "seconds": ("raw text to the file\n(lower is better)", "{:.0f} s", 0.5),
    "megabytes": ("size, against its quantised trie\n(lower is better)", "{:.0f} MB", 1),
    "speed": ("tokens scored a second\n(higher is better)", "{:.1f} M", 1),
}
_COLOURS = {"nce-lm": "#0072B2", "KenLM 5-gram": "#D55E00"}


def run(bench: Bench) -> None:
    if not kenlm.is_installed():
        show("KenLM 5-gram", kenlm.MISSING)
        return
    peer = quality.peer_model(bench)
    limit = f"{limit_of(bench.time, peer.seconds)}s"
    folder, file = bench.empty_the_cache() / "run", bench.scratch / "fast.ncelm"
    train = "train", bench.train, "--min-count", 1, "--out", folder
    commands = (
        [*train, "--config", "fast", "--time", limit],
        ["export", "-m", folder, "--out", file],
    )
    seconds = [seconds_of([*NCE_LM, *command], Path(os.devnull)) for command in commands]
    show(f"--config fast --time {limit}", "train {:.1f} s, export {:.1f} s".format(*seconds))
    test = json.loads(execute([*NCE_LM, "eval", "-m", file, bench.test, "--json"]).output)
    scorers = [*NCE_LM, "score", "-m", file], ["query", "-v", "sentence", peer.binary]
    lines = scoring.unseen_lines(bench)
    speeds = scoring.in_turns([scoring.timer_of(bench, command, lines) for command in scorers])
    figures = {
        "perplexity": [test["perplexity"], peer.perplexity(bench.test)],
        "seconds": [sum(seconds), peer.seconds],
        "megabytes": [file.stat().st_size / 1e6, peer.trie_bytes / 1e6],
        "speed": [speed / 1e6 for speed in speeds],
    }
    for axis, (ours, theirs) in figures.items():
        _, style, aim = _AXES[axis]
        is_met = ours / theirs > aim if axis == "speed" else ours / theirs <= aim
        both = f"{style.format(ours)} against {style.format(theirs)}"
        show(axis, f"{both}: {ours / theirs:.2f}x, {'within' if is_met else 'short of'} {aim}x")
    pictures.save("axes", _drawn(pictures.with_earlier("axes", bench, figures)))


def _drawn(corpora: dict[str, dict[str, list[float]]]) -> Figure:
    """Each bar is relative to KenLM's, so that corpora of any size share an axis."""
    figure = Figure((11, 1.3 + 0.75 * len(corpora)), dpi=100, layout="constrained")
    for axes, (axis, (title, style, _)) in zip(
        figure.subplots(1, 4, sharey=True), _AXES.items(), strict=True
    ):
        pairs = [figures[axis] for figures in corpora.values()]
        for side, (name, colour) in enumerate(_COLOURS.items()):
            places = [row + 0.38 * side - 0.19 for row in range(len(pairs))]
            bars = axes.barh(
                places, [x[side] / x[1] for x in pairs], 0.36, color=colour, label=name
            )
            axes.bar_label(bars, [style.format(x[side]) for x in pairs], padding=3)
        axes.set_title(title, fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.3 * axes.get_xlim()[1]), ylim=(len(pairs) - 0.5, -0.5))
        axes.set_yticks(range(len(pairs)), corpora, parse_math=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    return figure

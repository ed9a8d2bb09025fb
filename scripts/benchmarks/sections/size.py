"""Test perplexity against the size of a model's file, for our exports and for KenLM.

The default model is exported with several limits. KenLM's 5-gram is built as a probing hash table
and as a quantised trie, which is then pruned in two ways. The results are also plotted.
--brief builds only the most pruned trie, and gives the size that KenLM works out for a whole one.
"""

from collections.abc import Sequence
from pathlib import Path

from benchmarks import models, pictures
from benchmarks.commands import NCE_LM, join_words, run_command, run_for_json
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.pictures import Point
from benchmarks.report import show
from nce_lm.base import units

TITLE = "test perplexity against the size of the model's file, beside KenLM's"

_EXPORT_OPTIONS: list[list[str]] = [
    ["--keep-rare"],
    [],
    ["--max-size", "25MB"],
    ["--max-size", "12MB"],
]
# For each series of KenLM's tries, the count thresholds of each of its points.
_TRIE_PRUNINGS: dict[str, list[Sequence[int]]] = {
    "KenLM, quantised trie": [()],
    "KenLM, pruned trie": [(0, 0, 1), (0, 1)],
}
_BRIEF_TRIE_PRUNINGS: dict[str, list[Sequence[int]]] = {"KenLM, pruned trie": [(0, 1)]}


def run(bench: Bench) -> None:
    model = models.default_model(bench)
    counts_size = units.format_size((model.folder / "ngrams.safetensors").stat().st_size)
    show("the run", f"test {model.test_perplexity:.1f}, with {counts_size} of counts")
    series = {
        "nce-lm": [_measure_export(bench, model.folder, options) for options in _EXPORT_OPTIONS]
    }
    if kenlm.is_installed():
        probing = models.kenlm_model(bench)
        series["KenLM, probing"] = [_measure_kenlm(bench, "KenLM, probing", probing)]
        if bench.is_brief:
            show("  as a quantised trie", f"{probing.quantised_trie_bytes / 1e6:.0f} MB")
        prunings_by_name = _BRIEF_TRIE_PRUNINGS if bench.is_brief else _TRIE_PRUNINGS
        for name, prunings in prunings_by_name.items():
            series[name] = []
            for prune in prunings:
                trie = kenlm.KenLm(bench.train, bench.scratch, prune=prune, quantised_trie=True)
                series[name].append(_measure_kenlm(bench, join_words(name, *prune), trie))
    else:
        show("KenLM 5-gram", kenlm.MISSING_MESSAGE)
    pictures.plot_perplexity_against_cost("size", bench, series, "megabytes")


def _measure_export(bench: Bench, folder: Path, options: list[str]) -> Point:
    file = bench.scratch / "model.ncelm"
    seconds = run_command([*NCE_LM, "export", "-m", folder, "--out", file, *options]).seconds
    perplexity = run_for_json([*NCE_LM, "eval", "-m", file, bench.test])["perplexity"]
    return _show_point(join_words("export", *options), file, perplexity, seconds)


def _measure_kenlm(bench: Bench, label: str, peer: kenlm.KenLm) -> Point:
    return _show_point(label, peer.binary, peer.perplexity(bench.test), peer.seconds)


def _show_point(label: str, file: Path, perplexity: float, seconds: float) -> Point:
    megabytes = file.stat().st_size / 1e6
    show(label, f"test {perplexity:.1f} in {megabytes:.1f} MB, made in {seconds:.0f} s")
    return Point(megabytes, perplexity)

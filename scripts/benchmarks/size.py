"""test perplexity against the size of the model's file, beside KenLM's"""

import json
from pathlib import Path

from benchmarks import kenlm, pictures, quality
from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm.base import units
from nce_lm.storage.run import COUNTS

_OPTIONS = "--keep-rare", "", "--max-size 25MB", "--max-size 12MB"
_QUANTISED = "-a", 64, "-q", 8, "-b", 8, "trie"


def run(bench: Bench) -> None:
    report = quality.default_model(bench).report
    folder, out = Path(report["run"]), bench.scratch / "model.ncelm"
    counts = units.size((folder / COUNTS).stat().st_size)
    show("the run", f"test {report['test']['perplexity']:.1f}, with {counts} of counts")
    series: dict[str, list[pictures.Point]] = {"nce-lm": []}
    for options in map(str.split, _OPTIONS):
        seconds = execute([*NCE_LM, "export", "-m", folder, "--out", out, *options]).seconds
        figures = json.loads(execute([*NCE_LM, "eval", "-m", out, bench.test, "--json"]).output)
        series["nce-lm"].append(
            _shown(" ".join(["export", *options]), out, figures["perplexity"], seconds)
        )
    if kenlm.is_installed():
        peers = {"KenLM, probing": [()], "KenLM, quantised trie": [()]}
        for name, prunings in (peers | {"KenLM, pruned trie": [(0, 0, 1), (0, 1)]}).items():
            series[name] = [_kenlm(bench, name, floors) for floors in prunings]
    else:
        show("KenLM 5-gram", kenlm.MISSING)
    pictures.draw("size", bench, series, "megabytes")


def _kenlm(bench: Bench, name: str, floors: tuple[int, ...]) -> pictures.Point:
    peer = quality.peer_model(bench)
    if "trie" in name:
        pruning = ("--prune", *floors) if floors else ()
        peer = kenlm.KenLm(bench.train, bench.scratch, pruning, _QUANTISED)
    label = " ".join([name, *map(str, floors)])
    return _shown(label, peer.binary, peer.perplexity(bench.test), peer.seconds)


def _shown(label: str, file: Path, perplexity: float, seconds: float) -> pictures.Point:
    megabytes = file.stat().st_size / 1e6
    show(label, f"test {perplexity:.1f} in {megabytes:.1f} MB, made in {seconds:.0f} s")
    return megabytes, perplexity

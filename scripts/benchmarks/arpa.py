"""a 3-gram from `export --format arpa` beside lmplz's, both under KenLM's `query`"""

import json
import re

from benchmarks import kenlm, quality
from benchmarks.harness import NCE_LM, Bench, execute, show


def run(bench: Bench) -> None:
    if kenlm.is_installed():
        compare(bench, quality.default_model(bench).report["run"])
    else:
        show("lmplz", kenlm.MISSING)


def compare(bench: Bench, run: str) -> None:
    for pruning, options in ((("--prune", 0, 1), ()), ((), ("--keep-rare",))):
        peer = kenlm.KenLm(bench.train, bench.scratch, pruning, order=3)
        theirs, out = peer.perplexity(bench.test), bench.scratch / "ours.arpa"
        label = " ".join(["lmplz -o 3", *map(str, pruning)])
        show(label, f"test {theirs:.1f}, {peer.ngrams:,} n-grams, {peer.seconds:.0f} s")
        export = execute([*NCE_LM, "export", "-m", run, "--out", out, *options, "--json"])
        summary = execute(["query", "-v", "summary", out], bench.test).output
        ours = float(re.findall(r"including OOVs:\s*(\S+)", summary)[0])
        figures = f"{json.loads(export.output)['ngrams']:,} n-grams, {export.seconds:.0f} s"
        show(
            " ".join(["export", *options]), f"test {ours:.1f} ({ours / theirs - 1:+.1%}), {figures}"
        )

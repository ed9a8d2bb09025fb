"""The quality of an ARPA export, against lmplz's 3-gram.

The default model is exported as a 3-gram, and KenLM's `query` measures both files on the test
text. The two programs have opposite defaults: an export drops rare n-grams unless it is given
`--keep-rare`, and lmplz keeps them unless it is given `--prune`. So each export is compared with
lmplz's model both ways.
"""

import json
from collections.abc import Sequence

from benchmarks import models
from benchmarks.commands import NCE_LM, join_words, run_command
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.report import show

TITLE = "a 3-gram from `export --format arpa` beside lmplz's, both under KenLM's `query`"


def run(bench: Bench) -> None:
    if not kenlm.is_installed():
        show("lmplz", kenlm.MISSING_MESSAGE)
        return
    unpruned_perplexity = _measure_lmplz(bench, prune=())
    pruned_perplexity = _measure_lmplz(bench, prune=(0, 1))
    folder = models.default_model(bench).folder
    for options in ([], ["--keep-rare"]):
        arpa = bench.make_folder() / "ours.arpa"
        export = run_command([*NCE_LM, "export", "-m", folder, "--out", arpa, *options, "--json"])
        perplexity = kenlm.query_perplexity(arpa, bench.test)
        show(
            join_words("export", *options),
            f"{_describe(perplexity, json.loads(export.output)['ngrams'], export.seconds)}; "
            f"{perplexity / unpruned_perplexity - 1:+.1%} against lmplz unpruned, "
            f"{perplexity / pruned_perplexity - 1:+.1%} against it pruned",
        )


def _measure_lmplz(bench: Bench, prune: Sequence[int]) -> float:
    """Show a row for lmplz with those count thresholds, and return its test perplexity."""
    peer = kenlm.KenLm(bench.train, bench.scratch, order=3, prune=prune)
    perplexity = peer.perplexity(bench.test)
    label = join_words("lmplz -o 3", *kenlm.pruning_options(prune))
    show(label, _describe(perplexity, peer.num_ngrams, peer.seconds))
    return perplexity


def _describe(perplexity: float, num_ngrams: int, seconds: float) -> str:
    return f"test {perplexity:.1f}, {num_ngrams:,} n-grams, {seconds:.0f} s"

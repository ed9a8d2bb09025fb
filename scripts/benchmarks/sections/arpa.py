"""The quality of an ARPA export, against lmplz's 3-gram.

The default model is exported as a 3-gram, and KenLM's `query` measures both files on the test
text. A default export drops rare n-grams, so it is set beside a pruned model. An export with
`--keep-rare` is set beside an unpruned one.
"""

import json
from collections.abc import Sequence
from pathlib import Path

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
    folder = models.default_model(bench).folder
    _compare(bench, folder, export_options=[], prune=(0, 1))
    _compare(bench, folder, export_options=["--keep-rare"], prune=())


def _compare(bench: Bench, folder: Path, export_options: list[str], prune: Sequence[int]) -> None:
    """Show a row for lmplz with that pruning, and one for an export with those options."""
    peer = kenlm.KenLm(bench.train, bench.scratch, order=3, prune=prune)
    peer_perplexity = peer.perplexity(bench.test)
    show(
        join_words("lmplz -o 3", *kenlm.pruning_options(prune)),
        f"test {peer_perplexity:.1f}, {peer.num_ngrams:,} n-grams, {peer.seconds:.0f} s",
    )

    arpa = bench.scratch / "ours.arpa"
    export = run_command(
        [*NCE_LM, "export", "-m", folder, "--out", arpa, *export_options, "--json"]
    )
    num_ngrams = json.loads(export.output)["ngrams"]
    perplexity = kenlm.query_perplexity(arpa, bench.test)
    show(
        join_words("export", *export_options),
        f"test {perplexity:.1f} ({perplexity / peer_perplexity - 1:+.1%}), "
        f"{num_ngrams:,} n-grams, {export.seconds:.0f} s",
    )

"""The default model's exact perplexity and its training time, against KenLM's 5-gram.

Both keep every word, and both are timed from raw text to a saved model.
"""

from benchmarks import models
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.report import show

TITLE = "exact perplexity, and the time from raw text to a saved model"


def run(bench: Bench) -> None:
    ours = models.default_model(bench)
    show(f"nce-lm {models.describe_budget(bench)}", models.describe_model(ours))
    if not kenlm.is_installed():
        show("KenLM 5-gram", kenlm.MISSING_MESSAGE)
        return
    peer = models.kenlm_model(bench)
    peer_valid = peer.perplexity(bench.valid)
    peer_test = peer.perplexity(bench.test)
    show("KenLM 5-gram", f"valid {peer_valid:.1f}, test {peer_test:.1f}, {peer.seconds:.0f} s")
    show(
        "nce-lm / KenLM",
        f"{ours.test_perplexity / peer_test:.2f}x the perplexity, "
        f"{ours.seconds / peer.seconds:.1f}x the time",
    )

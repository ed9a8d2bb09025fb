"""Word vectors with default settings, against gensim's skip-gram.

We train on one thread and on all. With --other, our vectors and gensim's are then each grown by
`--init-from` on that corpus's validation text, and evaluated again to see what they have lost.
"""

from pathlib import Path

import nce_lm
from benchmarks import word_vectors
from benchmarks.commands import NCE_LM, run_command
from benchmarks.harness import Bench
from benchmarks.report import show

TITLE = "word vectors with no budget, beside gensim's skip-gram, and what growing does to them"


def run(bench: Bench) -> None:
    if not word_vectors.check_installed("gensim"):
        return
    peer = word_vectors.measure_gensim_skipgram(bench)
    one_thread = word_vectors.measure_ours(bench, "--threads", 1)
    all_threads = word_vectors.measure_ours(bench)
    show("  against gensim", f"{peer.seconds / all_threads.seconds:.1f}x as fast")
    show(
        f"  {bench.runtime.threads} threads against 1",
        f"{one_thread.seconds / all_threads.seconds:.2f}x",
    )
    if bench.other_corpus:
        text = bench.other_corpus / "valid.txt"
        _grow(bench, "that run", bench.scratch / word_vectors.OUR_LATEST_RUN, text)
        _grow(bench, "gensim's file", bench.scratch / word_vectors.GENSIM_SKIPGRAM_FILE, text)


def _grow(bench: Bench, label: str, original: Path, text: Path) -> None:
    """Train some vectors further on a new text, and show the words they gain and their quality."""
    grown = bench.scratch / "grown"
    options = ["--init-from", original, "--tokenizer", "whitespace", "--out", grown, "--overwrite"]
    seconds = run_command([*NCE_LM, "vectors", "train", text, *options]).seconds
    num_added = len(nce_lm.load_vectors(grown)) - len(nce_lm.load_vectors(original))
    result = word_vectors.evaluate_vectors(grown, seconds)
    show(f"{label}, with {num_added:,} more words", str(result))

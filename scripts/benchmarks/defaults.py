"""word vectors with no budget, beside gensim's skip-gram, and what growing does to them"""

from benchmarks import vectors
from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm.vectors.readers import open_vectors


def run(bench: Bench) -> None:
    if vectors.is_missing("gensim"):
        return
    theirs = vectors.skipgram_of_gensim(bench)
    one, all_cores = vectors.ours(bench, "--threads", 1), vectors.ours(bench)
    show("  against gensim", f"{theirs.seconds / all_cores.seconds:.1f}x as fast")
    show(f"  {bench.runtime.threads} threads against 1", f"{one.seconds / all_cores.seconds:.2f}x")
    if not bench.other:
        return
    origins = {
        "that run": bench.scratch / "vectors",
        "gensim's file": bench.scratch / "skipgram.bin",
    }
    for name, origin in origins.items():
        out = bench.scratch / "grown"
        options = "--init-from", origin, "--tokenizer", "whitespace", "--out", out, "--overwrite"
        seconds = execute(
            [*NCE_LM, "vectors", "train", bench.other / "valid.txt", *options]
        ).seconds
        grown, old = open_vectors(out), open_vectors(origin)
        added = len(grown.words) - len(old.words)
        show(f"{name}, with {added:,} more words", str(vectors.measure(seconds, grown)))

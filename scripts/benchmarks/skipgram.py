"""analogies, WordSim-353 and SimLex-999, beside gensim's skip-gram"""

from benchmarks import vectors
from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    if vectors.is_missing("gensim"):
        return
    theirs = vectors.skipgram_of_gensim(bench)
    vectors.race(theirs, lambda epochs: vectors.ours(bench, "--epochs", epochs), (2, 3, 4, 6))
    vectors.ours(bench, "--time", f"{theirs.seconds:.0f}s")
    vectors.gensim(bench, "gensim, rate 0.05, centred", "sg=1, sample=1e-4, alpha=0.05", True)

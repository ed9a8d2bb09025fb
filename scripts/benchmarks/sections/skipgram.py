"""The time that our skip-gram vectors need to match gensim's.

gensim trains for 5 epochs. We train for more and more, until we match it on all three sets. The
next row is for our default budget. The last two show what we reach in gensim's time, and what
gensim reaches when it is tuned; --brief leaves those out.
"""

from benchmarks import word_vectors
from benchmarks.harness import Bench

TITLE = "analogies, WordSim-353 and SimLex-999, beside gensim's skip-gram"


def run(bench: Bench) -> None:
    if not word_vectors.check_installed("gensim"):
        return
    peer = word_vectors.measure_gensim_skipgram(bench)
    word_vectors.race_to_match(bench, peer, epochs=(2, 3, 4, 6))
    word_vectors.measure_ours(bench)
    if bench.is_brief:
        return
    word_vectors.measure_ours(bench, "--time", f"{peer.seconds:.0f}s")
    word_vectors.measure_gensim(
        bench, "gensim, rate 0.05, centred", "sg=1, sample=1e-4, alpha=0.05", centred=True
    )

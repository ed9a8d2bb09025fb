"""The time that our CBOW vectors need to match gensim's.

gensim trains for 5 epochs. We train for more and more, until we match it on all three sets.
"""

from benchmarks import word_vectors
from benchmarks.harness import Bench

TITLE = "analogies, WordSim-353 and SimLex-999, beside gensim's CBOW"


def run(bench: Bench) -> None:
    if not word_vectors.check_installed("gensim"):
        return
    peer = word_vectors.measure_gensim(bench, "gensim", "sg=0, sample=1e-3")
    word_vectors.race_to_match(bench, peer, "--arch", "cbow", epochs=(2, 3, 4, 6))

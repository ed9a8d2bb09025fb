"""The time that our vectors with character n-grams need to match fastText's.

fastText trains for 5 epochs. We train for more and more, until we match it on all three sets.
gensim is needed only for its copies of those sets.
"""

from benchmarks import word_vectors
from benchmarks.harness import Bench

TITLE = "analogies, WordSim-353 and SimLex-999, beside fastText's skip-gram with n-grams of 3 to 6"


def run(bench: Bench) -> None:
    if not word_vectors.check_installed("fasttext", "gensim"):
        return
    peer = word_vectors.measure_fasttext(bench)
    word_vectors.race_to_match(bench, peer, "--subwords", "3-6", epochs=(3, 4, 5, 6, 8))

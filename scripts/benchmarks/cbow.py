"""analogies, WordSim-353 and SimLex-999, beside gensim's CBOW"""

from benchmarks import vectors
from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    if vectors.is_missing("gensim"):
        return
    vectors.race(
        vectors.gensim(bench, "gensim", "sg=0, sample=1e-3"),
        lambda epochs: vectors.ours(bench, "--arch", "cbow", "--epochs", epochs),
        (2, 3, 4, 6),
    )

"""analogies, WordSim-353 and SimLex-999, beside fastText's skip-gram with n-grams of 3 to 6"""

from benchmarks import vectors
from benchmarks.harness import Bench

# Its Python interface takes no seed, but its threads make every run differ.
_FASTTEXT = """
import fasttext
model = fasttext.train_unsupervised({corpus!r}, "skipgram", dim=100, ws=5, minCount=5, neg=5,
                                    minn=3, maxn=6, epoch=5, thread={threads})
with open({out!r}, "wb") as file:
    file.write(b"%d 100\\n" % len(model.words))
    for word in model.words:
        file.write(word.encode() + b" " + model[word].tobytes())
"""


def run(bench: Bench) -> None:
    if vectors.is_missing("fasttext", "gensim"):
        return
    vectors.race(
        vectors.mean_of("fastText", (vectors.peer(bench, _FASTTEXT, seed) for seed in bench.seeds)),
        lambda epochs: vectors.ours(bench, "--subwords", "3-6", "--epochs", epochs),
        (3, 4, 5, 6, 8),
    )

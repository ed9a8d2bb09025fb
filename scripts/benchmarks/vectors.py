"""What the sections on word vectors share. All times run from raw text to saved vectors."""

import importlib.util
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import NCE_LM, Bench, seconds_of, show
from nce_lm.vectors.readers import open_vectors
from nce_lm.vectors.sets import figures_of, read_set
from nce_lm.vectors.space import WordVectors

_SETS = "questions-words.txt", "wordsim353.tsv", "simlex999.txt"  # gensim ships them
_GENSIM = """
from gensim.models import Word2Vec
model = Word2Vec(corpus_file={corpus!r}, vector_size=100, window=5, min_count=5, negative=5,
                 epochs=5, workers={threads}, seed={seed}, {more})
model.wv.save_word2vec_format({out!r}, binary=True)
"""


class Result(NamedTuple):
    seconds: float
    analogies: float
    wordsim: float
    simlex: float

    def __str__(self) -> str:
        return (
            f"{self.analogies:.1%}, {self.wordsim:.3f}, {self.simlex:.3f} in {self.seconds:.1f} s"
        )


def is_missing(*peers: str) -> bool:
    missing = [peer for peer in peers if not importlib.util.find_spec(peer)]
    for peer in missing:
        show(peer, "skipped: not installed")
    return bool(missing)


def measure(seconds: float, vectors: WordVectors) -> Result:
    folder = Path(importlib.util.find_spec("gensim").origin).parent / "test" / "test_data"
    results = [figures_of(vectors, read_set(str(folder / name))) for name in _SETS]
    return Result(seconds, *(x.get("accuracy", x.get("spearman")) or 0.0 for x in results))


def mean_of(label: str, results: Iterable[Result]) -> Result:
    mean = Result(*np.mean(list(results), 0))
    show(label, str(mean))
    return mean


def ours(bench: Bench, *options: object) -> Result:
    def train(seed: int) -> Result:
        bench.empty_the_cache()
        shutil.rmtree(out := bench.scratch / "vectors", ignore_errors=True)
        settings = "--tokenizer", "whitespace", "--seed", seed, "--out", out, *options
        seconds = seconds_of([*NCE_LM, "vectors", "train", bench.train, *settings], bench.test)
        return measure(seconds, open_vectors(out))

    return mean_of(" ".join(map(str, ["nce-lm", *options])), map(train, bench.seeds))


def peer(bench: Bench, program: str, seed: int, more: str = "", centred: bool = False) -> Result:
    """Runs a program that leaves its vectors in the file `out`."""
    out = bench.scratch / "peer.vectors"
    facts = {"corpus": str(bench.train), "out": str(out), "threads": bench.runtime.threads}
    seconds = seconds_of(
        [sys.executable, "-c", program.format(seed=seed, more=more, **facts)], bench.test
    )
    vectors = open_vectors(out)
    if centred:
        vectors = replace(vectors, matrix=vectors.matrix - vectors.matrix.mean(0))
    return measure(seconds, vectors)


def gensim(bench: Bench, label: str, settings: str, centred: bool = False) -> Result:
    return mean_of(label, (peer(bench, _GENSIM, seed, settings, centred) for seed in bench.seeds))


@cache
def skipgram_of_gensim(bench: Bench) -> Result:
    result = gensim(bench, "gensim", "sg=1, sample=1e-4")
    (bench.scratch / "peer.vectors").rename(bench.scratch / "skipgram.bin")
    return result


def race(theirs: Result, train: Callable[[float], Result], budgets: Iterable[float]) -> None:
    """Raises the epochs until all three figures match the peer's."""
    for epochs in budgets:
        result = train(epochs)
        if all(mine >= other for mine, other in zip(result[1:], theirs[1:], strict=True)):
            show("  matched on all three", f"{theirs.seconds / result.seconds:.1f}x as fast")
            return
    show("  not matched", "")

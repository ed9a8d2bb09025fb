"""Train and evaluate word vectors, for `skipgram`, `cbow`, `subwords` and `defaults`.

Vectors are evaluated on Mikolov et al.'s analogies, WordSim-353 and SimLex-999. Every time runs
from raw text to saved vectors, and every row is the mean over the bench's seeds.
"""

import importlib.util
import logging
import shutil
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nce_lm
from benchmarks.commands import NCE_LM, join_words, time_command
from benchmarks.harness import Bench
from benchmarks.report import show

# These are in the scratch folder.
OUR_LATEST_RUN = "vectors"
GENSIM_SKIPGRAM_FILE = "skipgram.bin"
_PEER_FILE = "peer.vectors"

_EVALUATION_SETS = ("questions-words.txt", "wordsim353.tsv", "simlex999.txt")  # gensim ships them.

# Each peer's program leaves its vectors in the file `out`, in word2vec's binary format.
_GENSIM_PROGRAM = """
from gensim.models import Word2Vec
model = Word2Vec(corpus_file={corpus!r}, vector_size=100, window=5, min_count=5, negative=5,
                 epochs=5, workers={threads}, seed={seed}, {arguments})
model.wv.save_word2vec_format({out!r}, binary=True)
"""
# fastText's Python interface takes no seed, but its threads make every run differ.
_FASTTEXT_PROGRAM = """
import fasttext
model = fasttext.train_unsupervised({corpus!r}, "skipgram", dim=100, ws=5, minCount=5, neg=5,
                                    minn=3, maxn=6, epoch=5, thread={threads})
with open({out!r}, "wb") as file:
    file.write(b"%d 100\\n" % len(model.words))
    for word in model.words:
        file.write(word.encode() + b" " + model[word].tobytes())
"""


class Result(NamedTuple):
    """The time that some vectors took to train, and their quality."""

    seconds: float
    analogies: float  # accuracy
    wordsim: float  # Spearman's correlation
    simlex: float  # Spearman's correlation

    def __str__(self) -> str:
        return (
            f"{self.analogies:.1%}, {self.wordsim:.3f}, {self.simlex:.3f} in {self.seconds:.1f} s"
        )

    def is_as_good_as(self, other: "Result") -> bool:
        return (
            self.analogies >= other.analogies
            and self.wordsim >= other.wordsim
            and self.simlex >= other.simlex
        )


def check_installed(*peers: str) -> bool:
    """Return whether all those modules are installed, and show a row for each that is not."""
    missing = [peer for peer in peers if not importlib.util.find_spec(peer)]
    for peer in missing:
        show(peer, "skipped: not installed")
    return not missing


def evaluate_vectors(path: Path, seconds: float) -> Result:
    """Evaluate a run folder or a file of vectors. A set with too few known words scores 0."""
    gensim = importlib.util.find_spec("gensim")
    assert gensim and gensim.origin
    folder = Path(gensim.origin).parent / "test" / "test_data"
    sets = [folder / name for name in _EVALUATION_SETS]
    logging.disable(logging.WARNING)  # With a small corpus, it would warn of each set's coverage.
    try:
        analogies, wordsim, simlex = nce_lm.load_vectors(path).evaluate(*sets)
    finally:
        logging.disable(logging.NOTSET)
    return Result(
        seconds=seconds,
        analogies=analogies["accuracy"] or 0.0,
        wordsim=wordsim["spearman"] or 0.0,
        simlex=simlex["spearman"] or 0.0,
    )


def measure_ours(bench: Bench, *options: object) -> Result:
    """Train nce-lm's vectors with those options and each seed, and show the mean result."""
    out = bench.scratch / OUR_LATEST_RUN
    results = []
    for seed in bench.seeds:
        bench.use_empty_cache()
        shutil.rmtree(out, ignore_errors=True)
        command = [*NCE_LM, "vectors", "train", bench.train, "--tokenizer", "whitespace"]
        seconds = time_command([*command, "--seed", seed, "--out", out, *options])
        results.append(evaluate_vectors(out, seconds))
    return _show_mean(join_words("nce-lm", *options), results)


def measure_gensim(bench: Bench, label: str, arguments: str, *, centred: bool = False) -> Result:
    """Show the result of gensim's `Word2Vec` with those extra arguments, as Python source.

    If `centred`, the mean vector is subtracted before the evaluation.
    """
    return _measure_peer(bench, label, _GENSIM_PROGRAM, arguments, centred=centred)


@cache
def measure_gensim_skipgram(bench: Bench) -> Result:
    """Show the result of gensim's skip-gram the first time, and keep its last seed's vectors."""
    result = measure_gensim(bench, "gensim", "sg=1, sample=1e-4")
    (bench.scratch / _PEER_FILE).rename(bench.scratch / GENSIM_SKIPGRAM_FILE)
    return result


def measure_fasttext(bench: Bench) -> Result:
    """Show the result of fastText's skip-gram with character n-grams of 3 to 6."""
    return _measure_peer(bench, "fastText", _FASTTEXT_PROGRAM)


def race_to_match(bench: Bench, peer: Result, *options: object, epochs: Iterable[float]) -> None:
    """Train for each number of epochs in turn, until we match the peer on all three sets."""
    for num_epochs in epochs:
        ours = measure_ours(bench, *options, "--epochs", num_epochs)
        if ours.is_as_good_as(peer):
            show("  matched on all three", f"{peer.seconds / ours.seconds:.1f}x as fast")
            return
    show("  not matched", "")


def _measure_peer(
    bench: Bench, label: str, template: str, arguments: str = "", *, centred: bool = False
) -> Result:
    """Run a peer's program with each seed, and show the mean result."""
    out = bench.scratch / _PEER_FILE
    results = []
    for seed in bench.seeds:
        program = template.format(
            corpus=str(bench.train),
            out=str(out),
            threads=bench.runtime.threads,
            seed=seed,
            arguments=arguments,
        )
        seconds = time_command([sys.executable, "-c", program])
        results.append(evaluate_vectors(_write_centred_copy(out) if centred else out, seconds))
    return _show_mean(label, results)


def _write_centred_copy(path: Path) -> Path:
    """Write a file's vectors less their mean beside it, in word2vec's binary format."""
    vectors = nce_lm.load_vectors(path)
    centred = vectors.matrix - vectors.matrix.mean(0)
    copy = path.with_suffix(".centred")
    with copy.open("wb") as file:
        file.write(b"%d %d\n" % centred.shape)
        for word, vector in zip(vectors.words, centred, strict=True):
            file.write(word.encode() + b" " + vector.tobytes())
    return copy


def _show_mean(label: str, results: list[Result]) -> Result:
    mean = Result(*np.mean(results, axis=0))
    show(label, str(mean))
    return mean

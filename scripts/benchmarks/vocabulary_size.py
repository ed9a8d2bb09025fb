"""the time of a step on Zipf text, with the same network and k, as the vocabulary grows"""

import numpy as np

from benchmarks.harness import Bench, show
from nce_lm.text.preparation import Corpus

_SIZES = 10_000, 1_000_000
_LINES, _LINE_WORDS = 200_000, 20


def run(bench: Bench) -> None:
    plan = bench.plan(bench.prepare(bench.train), "model.ngrams=0")
    steppers = [bench.stepper(zipf_corpus(bench, size), plan) for size in _SIZES]
    times = bench.seconds_in_turns(*steppers)
    for size, seconds in zip(_SIZES, times, strict=True):
        show(f"V = {size:,}", f"{seconds * 1e3:.1f} ms, {seconds / times[0]:.2f}x")


def zipf_corpus(bench: Bench, size: int) -> Corpus:
    weights = 1 / np.arange(1, size - 1)
    words = np.random.default_rng(0).choice(
        len(weights), (_LINES, _LINE_WORDS), p=weights / weights.sum()
    )
    text, word_list = bench.scratch / "zipf.txt", bench.scratch / "zipf-words.txt"
    np.savetxt(text, words, "%d")
    np.savetxt(word_list, np.arange(len(weights)), "%d")
    return bench.prepare(text, f"vocabulary.file={word_list}")

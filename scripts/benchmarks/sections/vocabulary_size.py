"""How the time of a training step grows with the vocabulary. There is no peer.

The text is drawn by Zipf's law. Both sizes get the network and the number of noise words that are
planned for the bench's corpus, without counts. NCE should make the two times nearly equal.
"""

from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.training_steps import (
    WITHOUT_COUNTS,
    make_training_step,
    plan_training,
    prepare_benchmark_corpus,
    prepare_zipf_corpus,
)

TITLE = "the time of a step on Zipf text, with the same network and k, as the vocabulary grows"

_VOCABULARY_SIZES = (10_000, 1_000_000)


def run(bench: Bench) -> None:
    plan = plan_training(bench, prepare_benchmark_corpus(bench, bench.train), WITHOUT_COUNTS)
    steps = [
        make_training_step(bench, prepare_zipf_corpus(bench, size), plan)
        for size in _VOCABULARY_SIZES
    ]
    step_seconds = bench.seconds_per_call_in_turns(*steps)
    for size, seconds in zip(_VOCABULARY_SIZES, step_seconds, strict=True):
        show(f"V = {size:,}", f"{seconds * 1e3:.1f} ms, {seconds / step_seconds[0]:.2f}x")

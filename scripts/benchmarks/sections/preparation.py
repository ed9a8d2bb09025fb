"""The time to turn raw text into a vocabulary and token ids, against plain Python.

The peer is what one would write by hand: a pass to count the words, and a pass to look them up.
"""

from array import array
from collections import Counter
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.timing import measure_in_turns, time_call
from benchmarks.training_steps import prepare_benchmark_corpus

TITLE = "from raw text to a vocabulary and ids, with nothing cached"


def run(bench: Bench) -> None:
    def time_ours() -> float:
        return time_call(lambda: prepare_benchmark_corpus(bench, bench.train))

    def time_peer() -> float:
        return time_call(lambda: _prepare_in_plain_python(bench.train))

    our_seconds, peer_seconds = measure_in_turns([time_ours, time_peer], num_rounds=3)
    show("nce-lm", f"{our_seconds:.2f} s")
    show(
        "Counter, then dictionary look-ups",
        f"{peer_seconds:.2f} s; nce-lm is {peer_seconds / our_seconds:.2f}x as fast",
    )


def _prepare_in_plain_python(path: Path) -> None:
    counts = Counter[str]()
    with path.open(encoding="utf-8") as file:
        for line in file:
            counts.update(line.split())
    end_id = 0
    id_by_word = {word: index for index, (word, _) in enumerate(counts.most_common(), start=1)}
    look_up = id_by_word.__getitem__  # With `map`, this gives the peer its best speed.
    ids = array("i")
    with path.open(encoding="utf-8") as file:
        for line in file:
            ids.extend(map(look_up, line.split()))
            ids.append(end_id)

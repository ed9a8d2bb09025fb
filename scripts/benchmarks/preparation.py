"""from raw text to a vocabulary and ids, with nothing cached"""

import statistics
import time
from array import array
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import Bench, show


def run(bench: Bench) -> None:
    rounds = [
        (_seconds(lambda: bench.prepare(bench.train)), _seconds(lambda: _plain_python(bench.train)))
        for _ in range(3)
    ]
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    show("nce-lm", f"{ours:.2f} s")
    show(
        "Counter, then dictionary look-ups", f"{plain:.2f} s; nce-lm is {plain / ours:.2f}x as fast"
    )


def _plain_python(path: Path) -> None:
    counts: Counter[str] = Counter()
    with path.open(encoding="utf-8") as file:
        for line in file:
            counts.update(line.split())
    lookup = {word: index for index, (word, _) in enumerate(counts.most_common(), 1)}.__getitem__
    ids = array("i")
    with path.open(encoding="utf-8") as file:
        for line in file:
            ids.extend(map(lookup, line.split()))
            ids.append(0)


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start

"""Time functions, and compare measurements fairly on a machine whose speed varies."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

Measurement = Callable[[], float]  # Each call measures afresh, and returns a time or a speed.


def time_call(call: Callable[[], object]) -> float:
    """Return the seconds that one call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@contextmanager
def busy_process() -> Iterator[None]:
    """Keep one core busy, within a block or during each call of a decorated function."""
    program = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            process.stdout.readline()  # It has started.
            yield
        finally:
            process.kill()


def measure_in_turns(measurements: Sequence[Measurement], num_rounds: int) -> list[float]:
    """Return the median of each measurement over several rounds.

    Each round makes every measurement once, so the machine's slow spells fall on all alike.
    """
    rounds = [[measure() for measure in measurements] for _ in range(num_rounds)]
    return [statistics.median(results) for results in zip(*rounds, strict=True)]

"""tokens a second from text to printed scores, without start-up; and start-up and memory"""

import importlib.util
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path

import psutil

from benchmarks import kenlm, quality
from benchmarks.harness import NCE_LM, Bench, seconds_of, show
from nce_lm.base import units
from nce_lm.kenlm import Model

_WORDS = 5_000_000
_ROUNDS = 5
_LINES_PER_TURN = 5000
_PROCESSES = 8
_HOLD = """
import sys, nce_lm.api
if sys.argv[1:]:
    model = nce_lm.load(sys.argv[1], threads=1)
    for line in open(sys.argv[2], encoding="utf-8"):
        model.score(line)
print(flush=True)
sys.stdin.read()
"""


def run(bench: Bench) -> None:
    lines, threads = unseen_lines(bench), bench.runtime.threads
    models = {name: x.report for name, x in quality.scoring_models(bench).items()}
    peer = quality.peer_model(bench) if kenlm.is_installed() else None

    def speed(command: Sequence[object], share: int = 1) -> Callable[[], float]:
        return timer_of(bench, command, lines[: len(lines) // share])

    def scoring(name: str, *options: object) -> list[object]:
        return [*NCE_LM, "score", "-m", models[name]["run"], *options]

    one, timers = bench.write("one", lines[:1]), {}
    if peer:
        timers["KenLM's query"] = speed(["query", "-v", "sentence", peer.binary])
    for name, report in models.items():
        size = sum(x.stat().st_size for x in Path(report["run"]).glob("[bn]*.safetensors"))
        show(name, f"{quality.describe(quality.scoring_models(bench)[name])}, {units.size(size)}")
    timers["fast, 1 thread"] = speed(scoring("fast", "--threads", 1))
    timers[f"fast, {threads} threads"] = speed(scoring("fast"))
    timers["default, 1 thread"] = speed(scoring("default", "--threads", 1), 3)
    timers["  in fp32"] = speed(scoring("default", "--threads", 1, "--precision", "fp32"), 5)
    timers[f"default, {threads} threads"] = speed(scoring("default"))
    timers["  --log-z shortlist"] = speed(scoring("default", "--log-z", "shortlist"), 25)
    timers["  --log-z exact"] = speed(scoring("default", "--log-z", "exact"), 400)
    speeds = in_turns(list(timers.values()))
    for label, tokens in zip(timers, speeds, strict=True):
        ratio = f", {tokens / speeds[0]:.3g}x query" if peer else ""
        show(label, f"{tokens:,.0f} tokens/s{ratio}")

    if peer and importlib.util.find_spec("kenlm"):
        _one_line_at_a_time(lines, models["fast"]["run"], peer.binary)
    else:
        show("KenLM", "skipped: it needs its programs on PATH, and the kenlm module")
    commands = [sys.executable, "-c", "import torch"], *map(scoring, models)
    bare, *ours = in_turns([partial(seconds_of, x, one) for x in commands])
    few = bench.write("few", lines[:20_000])
    for name, seconds in zip(models, ours, strict=True):
        show(
            f"{name}, one line",
            f"{seconds:.2f} s with start-up, {seconds / bare:.2f}x `import torch`",
        )
        alone, many = (
            _memory(count, models[name]["run"], few) - _memory(count) for count in (1, _PROCESSES)
        )
        show(
            f"{name}, {_PROCESSES} processes",
            f"{units.size(many)} beyond their interpreters, {many / alone:.2f}x one's",
        )


def timer_of(bench: Bench, command: Sequence[object], lines: list[str]) -> Callable[[], float]:
    """A function that gives the command's tokens a second, without its start-up."""
    long, one = bench.write(f"lines-{len(lines)}", lines), bench.write("one", lines[:1])
    tokens = sum(len(line.split()) + 1 for line in lines)
    return lambda: tokens / (seconds_of(command, long) - seconds_of(command, one))


def unseen_lines(bench: Bench) -> list[str]:
    """A short text is repeated, which lets caches flatter every scorer."""
    lines, words = [], 0
    with (bench.unseen or bench.test).open(encoding="utf-8") as file:
        for line in cycle(filter(str.strip, file)):
            lines.append(line.strip().replace("<unk>", "<rare>"))
            if (words := words + len(line.split())) >= _WORDS:
                break
    return lines


def in_turns(timers: Sequence[Callable[[], float]], rounds: int = _ROUNDS) -> list[float]:
    figures = [[timer() for timer in timers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*figures, strict=True)]


def _one_line_at_a_time(lines: list[str], ours: str, theirs: Path) -> None:
    def speed(score: Callable[[str], object], starts: cycle) -> float:
        some, began = lines[next(starts) :][:_LINES_PER_TURN], time.perf_counter()
        for line in some:
            score(line)
        return len(some) / (time.perf_counter() - began)

    models = Model(ours), importlib.import_module("kenlm").Model(str(theirs))
    starts = range(0, len(lines), _LINES_PER_TURN)
    fast, peer = in_turns([partial(speed, x.score, cycle(starts)) for x in models], len(starts))
    show("fast, a line at a time", f"{fast:,.0f} lines/s, {fast / peer:.2f}x the kenlm module")


def _memory(count: int, *arguments: object) -> int:
    """Of so many processes together, with each shared page counted once."""
    command = [sys.executable, "-c", _HOLD, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with ExitStack() as stack:
        processes = [stack.enter_context(psutil.Popen(command, **pipes)) for _ in range(count)]
        for process in processes:
            process.stdout.readline()
        return sum(process.memory_full_info().pss for process in processes)

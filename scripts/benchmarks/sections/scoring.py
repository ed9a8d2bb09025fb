"""The speed, the start-up time and the memory of scoring, against KenLM.

The `fast` and the default model score 15 million words, from text to printed scores, in turns with
KenLM's `query`. Then `fast` scores a line at a time from Python, in turns with the kenlm module.
The last rows give the time of a command on one line, and the memory of eight processes that have
loaded the same model. --brief scores 6 million words, and leaves out those last rows.
"""

import importlib.util
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

import nce_lm.kenlm
from benchmarks import models
from benchmarks.commands import NCE_LM, PROGRAMS_FOLDER, Command, time_command
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.report import show
from benchmarks.scoring_speed import (
    NUM_ROUNDS,
    choose_builds,
    make_speed_measurement,
    read_lines_to_score,
)
from benchmarks.timing import Measurement, measure_in_turns
from nce_lm.base import units

TITLE = "tokens a second from text to printed scores, without start-up; and start-up and memory"

_SCORING_FILES = ("best.safetensors", "ngram*.safetensors")  # whose sizes make up a model's
_LINES_PER_ROUND = 5000  # from Python
_MAX_ROUNDS = 50
_NUM_PROCESSES = 8
_LINES_PER_PROCESS = 20_000  # Scoring them brings the model's pages into memory.


def run(bench: Bench) -> None:
    lines = read_lines_to_score(bench)
    trained_models = models.fast_and_default_models(bench)
    peer = models.kenlm_model(bench) if kenlm.is_installed() else None
    if peer:
        show("KenLM 5-gram", f"test {peer.perplexity(bench.test):.1f}")
    for name, model in trained_models.items():
        files = [file for pattern in _SCORING_FILES for file in model.folder.glob(pattern)]
        size = sum(file.stat().st_size for file in files)
        show(name, f"{models.describe_model(model)}, {units.format_size(size)}")
    folders = {name: model.folder for name, model in trained_models.items()}

    _compare_commands(bench, folders, peer, lines)
    if peer and importlib.util.find_spec("kenlm"):
        _compare_python_modules(folders["fast"], peer.binary, lines)
    else:
        show("KenLM", "skipped: it needs its programs on PATH, and the kenlm module")
    if not bench.is_brief:
        _show_start_up_and_memory(bench, folders, lines)


def _compare_commands(
    bench: Bench, folders: dict[str, Path], peer: kenlm.KenLm | None, lines: list[str]
) -> None:
    """Show the tokens a second of `query`, and of `nce-lm score` with several options."""

    def ours(
        name: str, *options: object, shorten_by: int = 1, program: Command = NCE_LM
    ) -> Measurement:
        """Measure a model with those options. Slower ones get a text so many times shorter."""
        command = [*program, "score", "-m", folders[name], *options]
        return make_speed_measurement(bench, command, lines[: len(lines) // shorten_by])

    threads = bench.runtime.threads
    measurements = {}
    if peer:
        measurements["KenLM's query"] = make_speed_measurement(bench, peer.scoring_command, lines)
    for suffix, program in choose_builds().items():
        measurements[f"fast, 1 thread{suffix}"] = ours("fast", "--threads", 1, program=program)
    measurements |= {
        f"fast, {threads} threads": ours("fast"),
        "default, 1 thread": ours("default", "--threads", 1, shorten_by=9),
        "  in fp32": ours("default", "--threads", 1, "--precision", "fp32", shorten_by=15),
        f"default, {threads} threads": ours("default", shorten_by=5),
        "  --log-z shortlist": ours("default", "--log-z", "shortlist", shorten_by=75),
        "  --log-z exact": ours("default", "--log-z", "exact", shorten_by=1200),
    }
    speeds = measure_in_turns(list(measurements.values()), bench.limit_rounds(NUM_ROUNDS))
    for label, speed in zip(measurements, speeds, strict=True):
        ratio = f", {speed / speeds[0]:.3g}x query" if peer else ""
        show(label, f"{speed:,.0f} tokens/s{ratio}")


def _compare_python_modules(our_folder: Path, peer_binary: Path, lines: list[str]) -> None:
    """Show the lines a second of `Model.score`. Each round has new lines, the same for both."""
    round_starts = range(0, len(lines), _LINES_PER_ROUND)[:_MAX_ROUNDS]

    def make_measurement(model: Any) -> Measurement:
        starts = cycle(round_starts)
        score = model.score

        def measure_next_round() -> float:
            first = next(starts)
            round_lines = lines[first : first + _LINES_PER_ROUND]
            start = time.perf_counter()
            for line in round_lines:
                score(line)
            return len(round_lines) / (time.perf_counter() - start)

        return measure_next_round

    measurements = [
        make_measurement(nce_lm.kenlm.Model(str(our_folder))),
        make_measurement(importlib.import_module("kenlm").Model(str(peer_binary))),
    ]
    ours, theirs = measure_in_turns(measurements, num_rounds=len(round_starts))
    show("fast, a line at a time", f"{ours:,.0f} lines/s, {ours / theirs:.2f}x the kenlm module")


def _show_start_up_and_memory(bench: Bench, folders: dict[str, Path], lines: list[str]) -> None:
    one_line = bench.write_lines("one", lines[:1])
    timings = [partial(time_command, [sys.executable, "-c", "import torch"])]
    for folder in folders.values():
        timings.append(partial(time_command, [*NCE_LM, "score", "-m", folder], one_line))
    torch_seconds, *our_seconds = measure_in_turns(timings, NUM_ROUNDS)

    text = bench.write_lines("few", lines[:_LINES_PER_PROCESS])
    for (name, folder), seconds in zip(folders.items(), our_seconds, strict=True):
        show(
            f"{name}, one line",
            f"{seconds:.2f} s with start-up, {seconds / torch_seconds:.2f}x `import torch`",
        )
        memory_of_one = _measure_model_memory(1, folder, text)
        memory_of_all = _measure_model_memory(_NUM_PROCESSES, folder, text)
        show(
            f"{name}, {_NUM_PROCESSES} processes",
            f"{units.format_size(memory_of_all)} beyond their interpreters, "
            f"{memory_of_all / memory_of_one:.2f}x one's",
        )


def _measure_model_memory(num_processes: int, model: Path, text: Path) -> int:
    """Return the bytes that a model adds to so many processes, once each has scored the text."""
    return _measure_total_memory(num_processes, model, text) - _measure_total_memory(num_processes)


def _measure_total_memory(num_processes: int, *arguments: Path) -> int:
    """Return the bytes of so many copies of hold_model.py, with each shared page counted once."""
    command = [sys.executable, PROGRAMS_FOLDER / "hold_model.py", *arguments]
    with ExitStack() as stack:  # Leaving it closes their standard input, which ends them.
        processes = []
        for _ in range(num_processes):
            process = psutil.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            processes.append(stack.enter_context(process))
        for process in processes:
            process.stdout.readline()  # It prints a line when it is ready.
        return sum(process.memory_full_info().pss for process in processes)

"""Run programs, and measure their time and memory.

A command is a sequence of strings, paths and numbers, each of which is passed through `str`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

Command = Sequence[object]

NCE_LM: Command = (sys.executable, "-m", "nce_lm")
REPOSITORY = Path(__file__).parents[2]
PROGRAMS_FOLDER = Path(__file__).parent / "programs"

_NO_INPUT = Path(os.devnull)
_SECONDS_BETWEEN_MEMORY_SAMPLES = 0.05


@dataclass(frozen=True)
class CommandResult:
    """What a command printed and what it cost. Memory is in bytes, and includes its workers."""

    output: str
    seconds: float
    peak_memory: int
    peak_private_memory: int  # without mapped files, such as the token ids and the libraries


def run_command(command: Command, stdin: Path = _NO_INPUT) -> CommandResult:
    """Run a command while sampling its memory. If it fails, exit with its error output."""
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
        stdin.open("rb") as source,
    ):
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdin=source, stdout=output, stderr=errors)
        peak_memory = 0
        peak_private_memory = 0
        while process.poll() is None:
            memory, private_memory = _sample_memory(process)
            peak_memory = max(peak_memory, memory)
            peak_private_memory = max(peak_private_memory, private_memory)
            with suppress(psutil.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_MEMORY_SAMPLES)
        seconds = time.perf_counter() - start
        if process.returncode:
            _exit_with_errors(command, errors)
        output.seek(0)
        return CommandResult(output.read(), seconds, peak_memory, peak_private_memory)


def run_for_json(command: Command) -> dict[str, Any]:
    """Run one of nce-lm's commands with `--json`, and return the object that it prints."""
    return json.loads(run_command([*command, "--json"]).output)


def time_command(command: Command, stdin: Path = _NO_INPUT) -> float:
    """Return the seconds that a command takes. If it fails, exit with its error output.

    This is more precise than `run_command`, which takes processor time from the command in order
    to watch its memory.
    """
    with (
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryFile("w+") as errors,
        stdin.open("rb") as source,
    ):
        start = time.perf_counter()
        arguments = list(map(str, command))
        process = subprocess.run(arguments, stdin=source, stdout=output, stderr=errors)
        seconds = time.perf_counter() - start
        if process.returncode:
            _exit_with_errors(command, errors)
        return seconds


def join_words(*words: object) -> str:
    """Write a command or its options as they would be typed, for a label or a message."""
    return " ".join(map(str, words))


def _exit_with_errors(command: Command, errors: IO[str]) -> NoReturn:
    errors.seek(0)
    sys.exit(f"{join_words(*command)} failed:\n{errors.read()}")


def _sample_memory(process: psutil.Process) -> tuple[int, int]:
    """Return the resident bytes of a process and its workers, with and without mapped files.

    Pages that workers share with their parent are counted for each of them, so this errs high.
    """
    total = 0
    private = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            usage = member.memory_info()
            total += usage.rss
            private += usage.rss - getattr(usage, "shared", 0)  # Only Linux reports it.
    return total, private

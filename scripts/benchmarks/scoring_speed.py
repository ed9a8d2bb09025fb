"""Measure the speed of a command that scores the lines of its standard input."""

from itertools import cycle

from benchmarks.commands import NCE_LM, Command, time_command
from benchmarks.harness import Bench
from benchmarks.timing import Measurement
from nce_lm import core

NUM_ROUNDS = 5  # of turns, when scorers are compared

_NUM_WORDS = 15_000_000
_NUM_BRIEF_WORDS = 6_000_000


def choose_builds() -> dict[str, Command]:
    """Return the command `nce-lm` for each build of the core to measure, by a suffix for labels.

    Many users' processors have only AVX2, so one with AVX-512 measures that build too.
    """
    builds: dict[str, Command] = {"": NCE_LM}
    if core.INSTRUCTION_SET == "avx512":
        builds[", AVX2"] = ["env", "NCE_LM_ISA=avx2", *NCE_LM]
    return builds


def read_lines_to_score(bench: Bench) -> list[str]:
    """Return 15 million words of --unseen, or of the test text, as lines. --brief takes 6 million.

    A shorter text is repeated, which lets the processor's caches flatter every scorer. A literal
    <unk> is renamed, as it is in KenLM's training text.
    """
    max_words = _NUM_BRIEF_WORDS if bench.is_brief else _NUM_WORDS
    lines = []
    num_words = 0
    with (bench.unseen_text or bench.test).open(encoding="utf-8") as file:
        for line in cycle(filter(str.strip, file)):
            lines.append(line.strip().replace("<unk>", "<rare>"))
            num_words += len(line.split())
            if num_words >= max_words:
                break
    return lines


def make_speed_measurement(bench: Bench, command: Command, lines: list[str]) -> Measurement:
    """Return a function that measures the command's tokens a second on those lines.

    The time that the command takes on one line stands for its start-up, and is subtracted.
    """
    all_lines = bench.write_lines(f"lines-{len(lines)}", lines)
    one_line = bench.write_lines("one", lines[:1])
    num_tokens = sum(len(line.split()) + 1 for line in lines)  # with each line's </s>
    return lambda: num_tokens / (time_command(command, all_lines) - time_command(command, one_line))

"""The keystrokes that `Model.complete` saves, against suggesting the commonest words.

A `fast` model is trained under the first of --times. A simulated user types the starts of about
150 test lines, and takes a word as soon as it is among the three suggestions.
"""

import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import cache
from heapq import nlargest
from pathlib import Path

import numpy as np

import nce_lm
from benchmarks.commands import NCE_LM, run_command
from benchmarks.harness import Bench
from benchmarks.report import show

TITLE = "the keystrokes that `complete` saves with three suggestions, beside word frequency alone"

# From the text before a word, and what has been typed of the word, to the suggestions.
Suggester = Callable[[str, str], list[str]]

_WORD = re.compile(r"[^\W_]+(?:['’][^\W_]+)*")  # letters and digits, with inner apostrophes
_LAST_CHARACTER = "\U0010ffff"
_NUM_LINES = 150
_LINE_LENGTH = 200  # characters
_NUM_SUGGESTIONS = 3


def run(bench: Bench) -> None:
    folder = bench.scratch / "completing"
    options = ["--config", "fast", "--time", f"{bench.time_limit}s", "--out", folder]
    run_command([*NCE_LM, "train", bench.train, *options])
    model = nce_lm.load(folder)
    call_seconds = []

    def suggest_by_model(before: str, typed: str) -> list[str]:
        start = time.perf_counter()
        completions = model.complete(before + typed, _NUM_SUGGESTIONS)
        call_seconds.append(time.perf_counter() - start)
        return [word for word, _ in completions]

    suggest_by_frequency = _make_frequency_suggester(bench.train)
    lines = _sample_lines(bench.test)
    show("word frequency", f"{_fraction_saved(lines, suggest_by_frequency):.1%} saved")
    show("fast", f"{_fraction_saved(lines, suggest_by_model):.1%} saved")
    median_ms, slow_ms = 1e3 * np.quantile(call_seconds, [0.5, 0.95])
    show("  a call", f"{median_ms:.1f} ms as the median, and {slow_ms:.1f} for one in twenty")


def _make_frequency_suggester(text: Path) -> Suggester:
    """Return a suggester of the text's commonest words that start with what has been typed."""
    counts = Counter[str]()
    with text.open(encoding="utf-8") as file:
        for line in file:
            counts.update(_WORD.findall(line))
    words = sorted(counts)

    @cache
    def commonest_with_prefix(prefix: str) -> list[str]:
        matches = words[bisect_left(words, prefix) : bisect_left(words, prefix + _LAST_CHARACTER)]
        return nlargest(_NUM_SUGGESTIONS, matches, key=lambda word: counts[word])

    return lambda _before, typed: commonest_with_prefix(typed)


def _sample_lines(text: Path) -> list[str]:
    """Return evenly spaced long lines, each cut after its last whole word within the length."""
    long_lines = [line for line in text.read_text("utf-8").splitlines() if len(line) > _LINE_LENGTH]
    stride = max(len(long_lines) // _NUM_LINES, 1)
    return [line[:_LINE_LENGTH].rpartition(" ")[0] for line in long_lines[::stride]]


def _fraction_saved(lines: list[str], suggest: Suggester) -> float:
    """Return the fraction of the lines' characters that the user does not have to type.

    To take a suggestion costs one key, which also types the space after the word.
    """
    num_saved = 0
    for line in lines:
        for match in _WORD.finditer(line):
            word = match[0]
            before = line[: match.start()]
            for num_typed in range(len(word)):
                if word in suggest(before, word[:num_typed]):
                    num_saved += len(word) - num_typed - 1
                    if line.startswith(" ", match.end()):
                        num_saved += 1
                    break
    return num_saved / sum(map(len, lines))

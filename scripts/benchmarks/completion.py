"""the keystrokes that `complete` saves with three suggestions, beside word frequency alone"""

import re
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import cache
from heapq import nlargest

import numpy as np

import nce_lm
from benchmarks.harness import NCE_LM, Bench, execute, show

_WORD = re.compile(r"[^\W_]+(?:['’][^\W_]+)*")
_LINES, _LENGTH, _SHOWN = 150, 200, 3


def run(bench: Bench) -> None:
    train = "train", bench.train, "--config", "fast", "--time", f"{bench.time}s"
    execute([*NCE_LM, *train, "--out", folder := bench.scratch / "completing"])
    model, counts, seconds = nce_lm.load(folder), Counter[str](), []
    with bench.train.open(encoding="utf-8") as file:
        for line in file:
            counts.update(_WORD.findall(line))
    words = sorted(counts)

    @cache
    def commonest(typed: str) -> list[str]:
        own = words[bisect_left(words, typed) : bisect_left(words, f"{typed}\U0010ffff")]
        return nlargest(_SHOWN, own, counts.get)

    def ours(before: str, typed: str) -> list[str]:
        began, found = time.perf_counter(), model.complete(before + typed, _SHOWN)
        seconds.append(time.perf_counter() - began)
        return [word for word, _ in found]

    lines = [x for x in bench.test.read_text("utf-8").splitlines() if len(x) > _LENGTH]
    lines = [x[:_LENGTH].rpartition(" ")[0] for x in lines[:: max(len(lines) // _LINES, 1)]]
    show("word frequency", f"{_saved(lines, lambda _, typed: commonest(typed)):.1%} saved")
    show("fast", f"{_saved(lines, ours):.1%} saved")
    times = 1e3 * np.quantile(seconds, [0.5, 0.95])
    show("  a call", "{:.1f} ms as the median, and {:.1f} for one in twenty".format(*times))


def _saved(lines: list[str], suggest: Callable[[str, str], list[str]]) -> float:
    """To choose a word takes one key, which types the space after it too."""
    saved = 0
    for line in lines:
        for found in _WORD.finditer(line):
            word, before, is_spaced = (
                found[0],
                line[: found.start()],
                line[found.end() :][:1] == " ",
            )
            typed = next((n for n in range(len(word)) if word in suggest(before, word[:n])), None)
            saved += 0 if typed is None else len(word) - typed - 1 + is_spaced
    return saved / sum(map(len, lines))

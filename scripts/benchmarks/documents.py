"""what the memory of a document gains and costs, and BLiMP's minimal pairs beside KenLM"""

import json
import re
import statistics
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import kenlm
from benchmarks.harness import NCE_LM, Bench, execute, seconds_of, show

_TIMED_LINES = 150_000
_CONTEXTS = "line", "stream"


def run(bench: Bench) -> None:
    with (bench.unseen or bench.train).open(encoding="utf-8") as file:
        long_text = bench.write("long", [line.rstrip() for line in islice(file, _TIMED_LINES)])
    report = bench.train_model("--time", bench.time).report
    model = "-m", report["run"]
    stream = execute([*NCE_LM, "eval", *model, bench.test, "--context", "stream", "--json"])
    before, after = report["test"]["perplexity"], json.loads(stream.output)["perplexity"]
    show(
        "test perplexity",
        f"{before:.1f} by lines, {after:.1f} as a stream: {after / before - 1:+.1%}",
    )
    commands = [[*NCE_LM, "score", *model, "--context", x, long_text] for x in _CONTEXTS]
    rounds = [[seconds_of(command, long_text) for command in commands] for _ in range(3)]
    line, remembering = map(statistics.median, zip(*rounds, strict=True))
    show("scoring with the memory", f"{line / remembering:.0%} of the speed by lines")
    if not bench.blimp:
        print("BLiMP skipped: give --blimp")
        return
    pairs = bench.write("pairs", _sentences(bench.blimp))
    scored = execute([*NCE_LM, "score", *model, "--log-z", "shortlist", pairs]).output.split()
    show("BLiMP, nce-lm", _accuracy([*map(float, scored)]))
    if kenlm.is_installed():
        show("BLiMP, KenLM", _accuracy(kenlm.KenLm(bench.train, bench.scratch).log10_probs(pairs)))


def _sentences(folder: Path) -> list[str]:
    """Each good one and then its bad one, in lower case and without punctuation, as `books` is."""
    lines = (x for file in sorted(folder.glob("*.jsonl")) for x in file.read_bytes().splitlines())
    return [
        " ".join(re.findall(r"[a-z]+(?:'[a-z]+)*", pair[key].lower()))
        for pair in map(json.loads, lines)
        for key in ("sentence_good", "sentence_bad")
    ]


def _accuracy(log_probs: list[float]) -> str:
    """A tie counts as a half."""
    good, bad = np.reshape(log_probs, (-1, 2)).T
    return f"{(1 + np.sign(good - bad)).mean() / 2:.1%} of {len(good):,} pairs"

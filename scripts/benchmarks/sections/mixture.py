"""What `interpolate` gains over each of its members. There is no other peer.

Default models of the corpus and of --other are mixed, with weights that are fitted on validation
lines from both. All three are then evaluated on test lines from both.
"""

from dataclasses import replace
from pathlib import Path

from benchmarks import models
from benchmarks.commands import NCE_LM, run_for_json
from benchmarks.harness import Bench
from benchmarks.report import show

TITLE = "a mixture of the models of two corpora, on text from both"

_LINES_PER_CORPUS = 1000


def run(bench: Bench) -> None:
    if not bench.other_corpus:
        show("mixture", "skipped: it needs --other")
        return
    other_bench = replace(bench, corpus=bench.other_corpus)
    first = models.default_model(bench).folder
    second = models.default_model(other_bench).folder
    valid = bench.write_lines(
        "both-valid", _read_start(bench.valid) + _read_start(other_bench.valid)
    )
    test = bench.write_lines("both-test", _read_start(bench.test) + _read_start(other_bench.test))

    mixture = bench.scratch / "mixture"
    report = run_for_json(
        [*NCE_LM, "interpolate", first, second, "--valid", valid, "--out", mixture]
    )
    weights = " and ".join(f"{weight:.2f}" for weight in report["weights"])
    for label, model in (
        (bench.corpus.name, first),
        (other_bench.corpus.name, second),
        (f"mixed by {weights}", mixture),
    ):
        metrics = run_for_json([*NCE_LM, "eval", "-m", model, test])
        show(label, f"test {metrics['perplexity']:.1f}, with {metrics['oov']:,} unknown words")


def _read_start(text: Path) -> list[str]:
    return text.read_text("utf-8").split("\n")[:_LINES_PER_CORPUS]

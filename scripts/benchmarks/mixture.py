"""a mixture of the models of two corpora, on text from both"""

import json
from dataclasses import replace

from benchmarks import quality
from benchmarks.harness import NCE_LM, Bench, execute, show

_LINES = 1000  # from each


def run(bench: Bench) -> None:
    if not bench.other:
        show("mixture", "skipped: it needs --other")
        return
    other = replace(bench, corpus=bench.other)
    compare(bench, other, *(quality.default_model(x).report["run"] for x in (bench, other)))


def compare(bench: Bench, other: Bench, *runs: str) -> None:
    valid, test = (
        bench.write(
            f"both-{name}", [y for x in texts for y in x.read_text("utf-8").split("\n")[:_LINES]]
        )
        for name, texts in (
            ("valid", (bench.valid, other.valid)),
            ("test", (bench.test, other.test)),
        )
    )
    out = bench.scratch / "mixture"
    mixed = execute([*NCE_LM, "interpolate", *runs, "--valid", valid, "--out", out, "--json"])
    weights = " and ".join(f"{x:.2f}" for x in json.loads(mixed.output)["weights"])
    labels = bench.corpus.name, other.corpus.name, f"mixed by {weights}"
    for label, model in zip(labels, (*runs, out), strict=True):
        figures = json.loads(execute([*NCE_LM, "eval", "-m", model, test, "--json"]).output)
        show(label, f"test {figures['perplexity']:.1f}, with {figures['oov']:,} unknown words")

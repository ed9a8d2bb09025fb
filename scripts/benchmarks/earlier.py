"""scoring, training, counting and word vectors, in turns with the commit that --earlier names"""

import json
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import scoring
from benchmarks.harness import NCE_LM, Bench, execute, seconds_of, show

_TOKENS = 2_000_000  # that are trained on


def run(bench: Bench) -> None:
    if not bench.earlier:
        print("skipped: give --earlier")
        return
    commands, lines = (NCE_LM, bench.earlier_command), scoring.unseen_lines(bench)
    epochs = min(_TOKENS / len(bench.prepare(bench.train).text.ids), 1)
    few = bench.write("few", bench.valid.read_text("utf-8").split("\n")[:100])

    def trained(command: list[object], *options: object) -> dict[str, Any]:
        out = "--out", tempfile.mkdtemp(dir=bench.scratch), "--tokenizer", "whitespace", "--json"
        return json.loads(execute([*command, *options, *out]).output)

    def model(command: list[object], *options: object) -> dict[str, Any]:
        texts = bench.train, "--valid", few, "--min-count", 1, "--set", "train.repeats=keep"
        return trained(command, "train", *texts, *options)

    def counting(command: list[object]) -> float:
        with_counts, alone = (model(command, "--epochs", 1e-4, "--ngrams", x) for x in (5, 0))
        return 1 / (with_counts["seconds"] - alone["seconds"])

    def compare(label: str, speed: Callable[[list[object]], float]) -> None:
        now, then = scoring.in_turns([partial(speed, x) for x in commands], bench.repeats)
        show(label, f"{now / then:.2f}x as fast as {bench.earlier}")

    for name, options in {"fast": ("--config", "fast"), "width 128": ("--dim", 128)}.items():
        options, reports = (*options, "--epochs", epochs), []

        def training(command: list[object]) -> float:
            reports.append(model(command, *options))  # noqa: B023
            return reports[-1]["tokens_per_second"]  # noqa: B023

        compare(f"training, {name}", training)
        figures = (x["valid"]["perplexity_known"] for x in reports[-2:])
        show("  perplexity", "{:.1f} against {:.1f}".format(*figures))
        file = bench.scratch / f"{len(name)}.ncelm"  # the earlier commit's, which both can read
        seconds_of(
            [*commands[1], "export", "-m", reports[-1]["run"], "--out", file], Path(os.devnull)
        )
        score, some = (
            ("score", "-m", file, "--threads", 1),
            lines[: None if name == "fast" else 50_000],
        )
        compare(
            f"scoring, {name}", lambda x, a=score, b=some: scoring.timer_of(bench, [*x, *a], b)()
        )
    compare("counting", counting)
    vectors = "vectors", "train", bench.train, "--epochs", 1
    compare("word vectors", lambda x: trained(x, *vectors)["tokens_per_second"])

"""a corpus that repeats itself, and a model that judges its own corpus"""

import random
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import kenlm
from benchmarks.harness import NCE_LM, Bench, auc, execute, show

_MOST_LINES = 50_000
_JUNK_SHARE = 0.01


def run(bench: Bench) -> None:
    with bench.train.open(encoding="utf-8") as file:
        lines = [line.rstrip() for line, _ in zip(file, range(_MOST_LINES), strict=False)]
    rng, words = random.Random(0), " ".join(lines).split()
    near = [line.replace(rng.choice(line.split()), rng.choice(words), 1) for line in lines]
    for label, text in {
        "once": lines,
        "three times": lines * 3,
        "with near copies": lines + near,
    }.items():
        corpus = bench.write("copies", text)
        report = bench.train_model("--epochs", 1, corpus=corpus).report
        valid, test = (report[split]["perplexity"] for split in ("valid", "test"))
        peer = kenlm.KenLm(corpus, bench.scratch) if kenlm.is_installed() else None
        beside = f"; KenLM's test {peer.perplexity(bench.test):.1f}" if peer else ""
        show(f"{len(lines):,} lines {label}", f"held out {valid:.1f}, test {test:.1f}{beside}")

    own, is_junk = _with_junk(lines, _JUNK_SHARE)
    new, is_new_junk = _with_junk(bench.test.read_text("utf-8").splitlines(), 0.5)
    corpus = bench.write("own", own)
    model = bench.train_model("--epochs", 1, corpus=corpus).report["run"]
    for label, text, labels, options in (
        ("held-out text", bench.write("new", new), is_new_junk, []),
        ("its own corpus", corpus, is_junk, []),
        ("its own corpus, --leave-out", corpus, is_junk, ["--leave-out"]),
    ):
        show(label, f"finds shuffled lines with an AUC of {_auc(model, text, labels, options):.3f}")
    known = bench.write(
        "known",
        mixed := [
            *rng.sample(own, min(len(own), 1000)),
            *bench.test.read_text("utf-8").splitlines()[:1000],
        ],
    )
    execute([*NCE_LM, "export", "-m", model, "--out", file := bench.scratch / "own.ncelm"])
    for label, options in {
        "filter": [model],
        "with --no-leave-out": [model, "--no-leave-out"],
        "by the export": [file],
    }.items():
        kept = execute([*NCE_LM, "filter", known, "--keep", "50%", "-m", *options]).output
        count = len({*kept.splitlines()} & {*own})
        show(label, f"keeps {count:,} of its own lines in the better half of {len(mixed):,}")


def _with_junk(lines: list[str], share: float) -> tuple[list[str], NDArray[np.bool_]]:
    """That share of the lines have their words shuffled."""
    rng, rows = random.Random(0), [line.split() for line in lines]
    is_junk = np.array([rng.random() < share for _ in rows])
    for index in np.flatnonzero(is_junk):
        rng.shuffle(rows[index])
    return [" ".join(row) for row in rows], is_junk


def _auc(model: str, text: Path, is_junk: NDArray[np.bool_], options: list[str]) -> float:
    scored = execute([*NCE_LM, "score", "-m", model, "--format", "perplexity", *options, text])
    return auc(np.array(scored.output.split(), float), is_junk)

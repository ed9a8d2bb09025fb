"""how well each figure finds web lines that people labelled as junk (AUC)"""

import json
from collections import Counter, defaultdict
from functools import partial
from itertools import compress, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks import kenlm
from benchmarks.harness import NCE_LM, Bench, auc, execute, show

_CLEAN_LINES = 60_000


def run(bench: Bench) -> None:
    if not bench.labelled:
        print("skipped: give --labelled")
        return
    for folder in sorted(x for x in bench.labelled.iterdir() if any(x.glob("*.json"))):
        lines, is_junk, pages, repeats = read(folder)
        crawl = bench.write("crawl", lines)
        own = _train(bench, crawl, "--epochs", 2)
        plain = {"length": -np.array([*map(len, lines)]), "repeats": repeats}
        # Each half of the pages is judged by a model of the other half's good lines.
        found = defaultdict(partial(np.zeros, len(lines)))
        for half in (pages % 2 == 0, pages % 2 == 1):
            clean = bench.write("clean", [*compress(lines, ~is_junk & ~half)])
            judged = bench.write("half", [*compress(lines, half)])
            for name, values in _figures(bench, clean, judged, own).items():
                found[name][half] = values
        _show(f"{folder.name}, {len(lines):,} lines", plain | found, is_junk)
        if folder.name == "en":
            with bench.train.open(encoding="utf-8") as file:
                clean = bench.write("clean", [x.rstrip() for x in islice(file, _CLEAN_LINES)])
            found |= _figures(bench, clean, crawl, own)
            _show("en, by the corpus's model", plain | found, is_junk)


def read(
    folder: Path,
) -> tuple[list[str], NDArray[np.bool_], NDArray[np.int64], NDArray[np.int64]]:
    """The distinct lines in their order; which are junk; their pages; and how often each came."""
    files = (folder / f"{split}.json" for split in ("train", "dev", "test"))
    pages = (page for file in files if file.exists() for page in json.loads(file.read_bytes()))
    distinct = {tuple(page["text"]): page["labels"] for page in pages}
    firsts, counts = {}, Counter[str]()
    for number, (texts, labels) in enumerate(distinct.items()):
        for text, label in zip(texts, labels, strict=True):
            if line := " ".join(text.split()):
                firsts.setdefault(line, (label == "0", number))
                counts[line] += 1
    is_junk, numbers = map(np.array, zip(*firsts.values(), strict=True))
    return [*firsts], is_junk, numbers, np.array([*counts.values()])


def _figures(bench: Bench, clean: Path, crawl: Path, own: str) -> dict[str, NDArray[np.float64]]:
    model, figures = _train(bench, clean), {}
    if kenlm.is_installed():
        tokens = [len(line.split()) + 1 for line in crawl.read_bytes().splitlines()]
        figures["KenLM"] = -np.array(kenlm.KenLm(clean, bench.scratch).log10_probs(crawl)) / tokens
    for name, options in {
        "perplexity": ["perplexity"],
        "bits per byte": ["bits-per-byte"],
        "against the crawl": ["bits-per-byte", "--against", own, "--leave-out"],
        "junk": ["junk"],
    }.items():
        scored = execute([*NCE_LM, "score", "-m", model, crawl, "--format", *options])
        figures[name] = np.array(scored.output.split(), float)
    return figures


def _train(bench: Bench, text: Path, *options: object) -> str:
    out = "--out", bench.scratch / text.stem, "--overwrite", "--json"
    trained = execute([*NCE_LM, "train", text, *out, *options])
    return json.loads(trained.output)["run"]


def _show(label: str, figures: dict[str, NDArray[np.float64]], is_junk: NDArray[np.bool_]) -> None:
    show(label, ", ".join(f"{name} {auc(values, is_junk):.3f}" for name, values in figures.items()))

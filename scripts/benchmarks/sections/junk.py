"""How well each of `score`'s measures finds junk among web lines, as an AUC.

The baselines are a line's shortness, how often it is repeated, and KenLM's perplexity. Each half
of the pages is judged by models of the other half's good lines. English is judged a second time,
by models of the bench's corpus.
"""

from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.commands import NCE_LM, run_command, run_for_json
from benchmarks.harness import Bench
from benchmarks.labelled import WebLines, find_language_folders, read_web_lines
from benchmarks.peers import kenlm
from benchmarks.report import auc, show

TITLE = "how well each figure finds web lines that people labelled as junk (AUC)"

Measures = dict[str, NDArray[np.float64]]  # by name: each line's value, which is higher for junk

_MAX_CORPUS_LINES = 60_000


def run(bench: Bench) -> None:
    if not bench.web_lines_folder:
        print("skipped: give --labelled")
        return
    for folder in find_language_folders(bench.web_lines_folder):
        web = read_web_lines(folder)
        crawl = bench.write_lines("crawl", web.lines)
        crawl_model = _train(bench, crawl, "--epochs", 2)
        measures = _cross_validate(bench, web, crawl_model)
        _show_aucs(f"{folder.name}, {len(web.lines):,} lines", web, measures)
        if folder.name == "en":
            with bench.train.open(encoding="utf-8") as file:
                corpus_lines = [line.rstrip() for line in islice(file, _MAX_CORPUS_LINES)]
            clean = bench.write_lines("clean", corpus_lines)
            measures = _measure_lines(bench, clean, crawl, crawl_model)
            _show_aucs("en, by the corpus's model", web, measures)


def _cross_validate(bench: Bench, web: WebLines, crawl_model: str) -> Measures:
    """Measure each half of the pages with models of the other half's good lines."""
    measures: Measures = {}
    for is_judged in web.halves():
        clean = bench.write_lines("clean", web.select(~web.is_junk & ~is_judged))
        judged = bench.write_lines("half", web.select(is_judged))
        for name, values in _measure_lines(bench, clean, judged, crawl_model).items():
            measures.setdefault(name, np.zeros(len(web.lines)))[is_judged] = values
    return measures


def _measure_lines(bench: Bench, clean: Path, judged: Path, crawl_model: str) -> Measures:
    """Train on the clean text, and return every measure of the judged text's lines.

    `crawl_model` is the run folder of a model of all the pages, junk included.
    """
    model = _train(bench, clean)
    measures = {}
    if kenlm.is_installed():
        num_tokens = [len(line.split()) + 1 for line in judged.read_bytes().splitlines()]
        log10_probs = np.array(kenlm.KenLm(clean, bench.scratch).log10_probs(judged))
        measures["KenLM"] = -log10_probs / num_tokens
    options_by_name = {
        "perplexity": ["--format", "perplexity"],
        "bits per byte": ["--format", "bits-per-byte"],
        "against the crawl": ["--format", "bits-per-byte", "--against", crawl_model, "--leave-out"],
        "junk": ["--format", "junk"],
    }
    for name, options in options_by_name.items():
        output = run_command([*NCE_LM, "score", "-m", model, judged, *options]).output
        measures[name] = np.array(output.split(), float)
    return measures


def _train(bench: Bench, text: Path, *options: object) -> str:
    """Train a model into a folder that is named after the text, and return that folder."""
    out = bench.scratch / text.stem
    return run_for_json([*NCE_LM, "train", text, "--out", out, "--overwrite", *options])["run"]


def _show_aucs(label: str, web: WebLines, measures: Measures) -> None:
    """Show the AUC of the two baselines that need no model, and then of each measure."""
    lengths = np.array([len(line) for line in web.lines])
    columns = {"length": -lengths, "repeats": web.counts, **measures}
    aucs = [f"{name} {auc(values, web.is_junk):.3f}" for name, values in columns.items()]
    show(label, ", ".join(aucs))

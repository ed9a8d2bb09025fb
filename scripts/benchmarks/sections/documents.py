"""What the document cache gains and costs, and how well a model judges grammar.

A model is trained under the first of --times. It scores the test text as separate lines, and then
as one stream, which uses the document cache. With --blimp, the model and KenLM's 5-gram are each
asked to prefer the grammatical sentence in BLiMP's minimal pairs.
"""

import json
import re
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.commands import NCE_LM, run_command, run_for_json, time_command
from benchmarks.harness import Bench, TrainedModel
from benchmarks.peers import kenlm
from benchmarks.report import show
from benchmarks.timing import measure_in_turns

TITLE = "what the memory of a document gains and costs, and BLiMP's minimal pairs beside KenLM"

_MAX_TIMED_LINES = 150_000


def run(bench: Bench) -> None:
    model = bench.train_model("--time", bench.time_limit)
    _show_gain(bench, model)
    _show_cost(bench, model)
    if bench.blimp_folder:
        _compare_on_blimp(bench, model, bench.blimp_folder)
    else:
        print("BLiMP skipped: give --blimp")


def _show_gain(bench: Bench, model: TrainedModel) -> None:
    by_lines = model.test_perplexity
    command = [*NCE_LM, "eval", "-m", model.folder, bench.test, "--context", "stream"]
    as_stream = run_for_json(command)["perplexity"]
    show(
        "test perplexity",
        f"{by_lines:.1f} by lines, {as_stream:.1f} as a stream: {as_stream / by_lines - 1:+.1%}",
    )


def _show_cost(bench: Bench, model: TrainedModel) -> None:
    with (bench.unseen_text or bench.train).open(encoding="utf-8") as file:
        text = bench.write_lines("long", [line.rstrip() for line in islice(file, _MAX_TIMED_LINES)])
    timings = [
        partial(time_command, [*NCE_LM, "score", "-m", model.folder, "--context", context, text])
        for context in ("line", "stream")
    ]
    line_seconds, stream_seconds = measure_in_turns(timings, num_rounds=3)
    show("scoring with the memory", f"{line_seconds / stream_seconds:.0%} of the speed by lines")


def _compare_on_blimp(bench: Bench, model: TrainedModel, folder: Path) -> None:
    pairs = bench.write_lines("pairs", _read_blimp(folder))
    scoring = run_command([*NCE_LM, "score", "-m", model.folder, "--log-z", "shortlist", pairs])
    show("BLiMP, nce-lm", _describe_accuracy(list(map(float, scoring.output.split()))))
    if kenlm.is_installed():
        peer = kenlm.KenLm(bench.train, bench.scratch)
        show("BLiMP, KenLM", _describe_accuracy(peer.log10_probs(pairs)))


def _read_blimp(folder: Path) -> list[str]:
    """Return each pair's good sentence and then its bad one.

    They are in lower case and without punctuation, like the `books` corpus.
    """
    sentences = []
    for file in sorted(folder.glob("*.jsonl")):
        for line in file.read_bytes().splitlines():
            pair = json.loads(line)
            for key in ("sentence_good", "sentence_bad"):
                sentences.append(" ".join(re.findall(r"[a-z]+(?:'[a-z]+)*", pair[key].lower())))
    return sentences


def _describe_accuracy(log_probs: list[float]) -> str:
    """Say how often the first sentence of a pair scores higher. A tie counts as a half."""
    good, bad = np.reshape(log_probs, (-1, 2)).T
    accuracy = (1 + np.sign(good - bad)).mean() / 2
    return f"{accuracy:.1%} of {len(good):,} pairs"

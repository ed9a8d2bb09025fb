"""How time and memory grow with the length of the corpus. There is no peer.

One copy of the corpus and ten copies are each prepared and trained on, with the same settings.
That is done with the text as lines, and again with all of it on one line. Time should grow in
proportion, and memory hardly at all.
"""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.commands import NCE_LM, PROGRAMS_FOLDER, run_command
from benchmarks.harness import Bench
from benchmarks.report import show
from benchmarks.training_steps import WITHOUT_COUNTS, plan_training, prepare_benchmark_corpus
from nce_lm.base import units
from nce_lm.config.keys import with_settings
from nce_lm.config.loading import dump_settings

TITLE = "ten copies of the corpus against one; memory is the peak, without mapped files"

_NUM_COPIES = 10
_TRAINED_TOKENS = 1_200_000  # enough to get into a second round of batches
_NUM_VALID_LINES = 200


class Costs(NamedTuple):
    preparing_seconds: float
    preparing_memory: int
    training_memory: int


# For each field of `Costs`, its label and how to write it.
_ROWS = (
    ("preparing, time", units.format_duration),
    ("preparing, memory", units.format_size),
    ("training, memory", units.format_size),
)


def run(bench: Bench) -> None:
    # The counts are left out, since they do grow with the corpus, up to a limit.
    plan = plan_training(bench, prepare_benchmark_corpus(bench, bench.train), WITHOUT_COUNTS)
    settings = bench.scratch / "settings.yaml"
    settings.write_text(dump_settings(with_settings(plan, {"train.epochs": None})))

    for layout, line_end in (("lines", b"\n"), ("one line", b" ")):
        short = _measure_costs(bench, settings, 1, line_end)
        long = _measure_costs(bench, settings, _NUM_COPIES, line_end)
        for (label, describe), before, after in zip(_ROWS, short, long, strict=True):
            growth = f"{describe(before)} to {describe(after)}, {after / before:.2f}x"
            show(f"{layout}: {label}", growth)


def _measure_costs(bench: Bench, settings: Path, num_copies: int, line_end: bytes) -> Costs:
    """Prepare so many copies of the corpus, and then train from the corpus cache."""
    valid = bench.scratch / "short-valid.txt"
    valid_lines = bench.valid.read_bytes().splitlines(keepends=True)
    valid.write_bytes(b"".join(valid_lines[:_NUM_VALID_LINES]))
    text = bench.scratch / "copies.txt"
    with text.open("wb") as file:
        for _ in range(num_copies):
            with bench.train.open("rb") as source:
                file.writelines(line.replace(b"\n", line_end) for line in source)

    cache = bench.use_empty_cache()
    preparing = run_command([sys.executable, PROGRAMS_FOLDER / "prepare_corpus.py", text, settings])
    seconds, num_tokens = map(float, preparing.output.split())
    epochs = min(1, _TRAINED_TOKENS / num_tokens)
    options = ["--config", settings, "--epochs", epochs, "--valid", valid, "--out", cache / "run"]
    training = run_command([*NCE_LM, "train", text, *options])
    shutil.rmtree(cache)
    return Costs(seconds, preparing.peak_private_memory, training.peak_private_memory)

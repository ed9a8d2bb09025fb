"""fastText's classifiers, through its Python module."""

import importlib
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.commands import run_command
from benchmarks.harness import Bench
from benchmarks.labelled import LABEL_PREFIX


class TrainedClassifier(NamedTuple):
    path: Path  # The next training overwrites it.
    seconds: float


def train(bench: Bench, text: Path, arguments: Mapping[str, object]) -> TrainedClassifier:
    """Call `train_supervised` with those arguments, in a process of its own.

    With few threads, fastText 0.9.3 relies on new memory being zero. MALLOC_PERTURB_=255 makes
    glibc see to that.
    """
    path = bench.scratch / "peer.bin"
    arguments = {**arguments, "thread": bench.runtime.threads}
    program = (
        "import fasttext\n"
        f"model = fasttext.train_supervised({str(text)!r}, verbose=0, **{arguments})\n"
        f"model.save_model({str(path)!r})"
    )
    result = run_command(["env", "MALLOC_PERTURB_=255", sys.executable, "-c", program])
    return TrainedClassifier(path, result.seconds)


def load(path: Path) -> Any:
    return importlib.import_module("fasttext").load_model(str(path))


def predict_best_labels(path: Path, texts: Iterable[str]) -> list[str]:
    """Return each text's likeliest label under the model at that path, without its prefix."""
    ranked_labels, _ = load(path).predict(list(texts))
    return [labels[0].removeprefix(LABEL_PREFIX) for labels in ranked_labels]

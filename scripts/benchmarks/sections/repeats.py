"""Whether repeated text misleads training, and whether a model favours its own corpus.

1. A model is trained on some lines, on three copies of them, and on them with near copies. Its
   held-out and test perplexities should hardly change. KenLM's test perplexity is beside them.
2. A model is trained on lines of which a few have their words shuffled. It should find those as
   well as it finds shuffled lines in new text.
3. That model filters a mix of its own lines and new ones, and should keep both alike.
"""

import random
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.commands import NCE_LM, run_command
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.report import auc, show

TITLE = "a corpus that repeats itself, and a model that judges its own corpus"

_MAX_LINES = 50_000
_SHUFFLED_FRACTION_OF_CORPUS = 0.01
_SHUFFLED_FRACTION_OF_NEW_TEXT = 0.5
_NUM_FILTERED_LINES = 1000  # of the model's own, and again of new ones


def run(bench: Bench) -> None:
    with bench.train.open(encoding="utf-8") as file:
        lines = [line.rstrip() for line in islice(file, _MAX_LINES)]
    rng = random.Random(0)
    _show_training_on_copies(bench, rng, lines)

    corpus_lines, is_shuffled = _shuffle_some_lines(lines, _SHUFFLED_FRACTION_OF_CORPUS)
    corpus = bench.write_lines("own", corpus_lines)
    model = bench.train_model("--epochs", 1, text=corpus).folder

    test_lines = bench.test.read_text("utf-8").splitlines()
    new_lines, is_new_shuffled = _shuffle_some_lines(test_lines, _SHUFFLED_FRACTION_OF_NEW_TEXT)
    _show_auc("held-out text", model, bench.write_lines("new", new_lines), is_new_shuffled)
    _show_auc("its own corpus", model, corpus, is_shuffled)
    _show_auc("its own corpus, --leave-out", model, corpus, is_shuffled, "--leave-out")

    _show_filtering(bench, rng, model, corpus_lines, test_lines)


def _show_training_on_copies(bench: Bench, rng: random.Random, lines: list[str]) -> None:
    all_words = " ".join(lines).split()
    # Each has one word replaced by a random one.
    near_copies = [
        line.replace(rng.choice(line.split()), rng.choice(all_words), 1) for line in lines
    ]
    corpora = {"once": lines, "three times": lines * 3, "with near copies": lines + near_copies}
    for label, corpus_lines in corpora.items():
        corpus = bench.write_lines("copies", corpus_lines)
        model = bench.train_model("--epochs", 1, text=corpus)
        results = f"held out {model.valid_perplexity:.1f}, test {model.test_perplexity:.1f}"
        if kenlm.is_installed():
            peer = kenlm.KenLm(corpus, bench.scratch)
            results += f"; KenLM's test {peer.perplexity(bench.test):.1f}"
        show(f"{len(lines):,} lines {label}", results)


def _shuffle_some_lines(lines: list[str], fraction: float) -> tuple[list[str], NDArray[np.bool_]]:
    """Shuffle the words in about that fraction of the lines. Return all the lines, and which."""
    rng = random.Random(0)
    sentences = [line.split() for line in lines]
    is_shuffled = np.array([rng.random() < fraction for _ in sentences])
    for index in np.flatnonzero(is_shuffled):
        rng.shuffle(sentences[index])
    return [" ".join(words) for words in sentences], is_shuffled


def _show_auc(
    label: str, model: Path, text: Path, is_shuffled: NDArray[np.bool_], *options: str
) -> None:
    """Show how well perplexity finds the shuffled lines of a text."""
    scoring = run_command([*NCE_LM, "score", "-m", model, "--format", "perplexity", *options, text])
    perplexities = np.array(scoring.output.split(), float)
    show(label, f"finds shuffled lines with an AUC of {auc(perplexities, is_shuffled):.3f}")


def _show_filtering(
    bench: Bench, rng: random.Random, model: Path, corpus_lines: list[str], new_lines: list[str]
) -> None:
    """Show how many of a model's own lines `filter --keep 50%` keeps, from a mix with new ones."""
    mixed_lines = rng.sample(corpus_lines, min(len(corpus_lines), _NUM_FILTERED_LINES))
    mixed_lines += new_lines[:_NUM_FILTERED_LINES]
    mixed = bench.write_lines("known", mixed_lines)
    exported = bench.scratch / "own.ncelm"
    run_command([*NCE_LM, "export", "-m", model, "--out", exported])
    options_by_label = {
        "filter": ["-m", model],
        "with --no-leave-out": ["-m", model, "--no-leave-out"],
        "by the export": ["-m", exported],
    }
    for label, options in options_by_label.items():
        kept = run_command([*NCE_LM, "filter", mixed, "--keep", "50%", *options]).output
        num_kept = len(set(kept.splitlines()) & set(corpus_lines))
        show(
            label, f"keeps {num_kept:,} of its own lines in the better half of {len(mixed_lines):,}"
        )

"""The error that each estimate of ln Z causes, and how well the default scores rank lines.

The `fast` and the default model score natural and unnatural text with each `--log-z`, and the
perplexities are compared with the exact ones. Then they and KenLM's 5-gram have two tasks: to
prefer a line to a copy with two words swapped, and to prefer real lines to gibberish.
"""

import logging
import random
import string
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import nce_lm
from benchmarks import models
from benchmarks.harness import Bench
from benchmarks.peers import kenlm
from benchmarks.report import show

TITLE = "how far each `--log-z` is from the exact scores, and how well the scores decide"

FileScorer = Callable[[Path], NDArray[np.float64]]  # Gives each line's log-probability.

_NUM_SAMPLED_LINES = 500
_UNSEEN_STRIDE = 200  # One line of --unseen in so many is sampled.
_NUM_GIBBERISH_LINES = 100
_GIBBERISH_LINE_LENGTHS = range(3, 30)  # words
_GIBBERISH_WORD_LENGTH = 7


def run(bench: Bench) -> None:
    logging.getLogger("nce_lm").setLevel(logging.ERROR)  # It would warn of the gibberish.
    test_lines = _read_lines(bench.test)
    texts = _make_texts(bench, test_lines)
    for name, trained in models.fast_and_default_models(bench).items():
        model = nce_lm.load(trained.folder)
        for label, lines in texts.items():
            show(f"{name}, {label}", _describe_log_z_errors(model, lines))
        show(name, _describe_rankings(bench, test_lines, partial(_score_file, model)))
    if kenlm.is_installed():
        peer = models.kenlm_model(bench)
        rankings = _describe_rankings(
            bench, test_lines, lambda path: np.array(peer.log10_probs(path))
        )
        show("KenLM", rankings)


def _read_lines(path: Path) -> list[str]:
    """Return the lines that are not blank."""
    return [line for line in path.read_text("utf-8").split("\n") if line.split()]


def _make_texts(bench: Bench, test_lines: list[str]) -> dict[str, list[str]]:
    """Return the texts that ln Z is tried on, by their labels."""
    rng = random.Random(0)
    sentences = [line.split() for line in test_lines[:_NUM_SAMPLED_LINES]]
    texts = {
        "test text": test_lines,
        "shuffled words": [" ".join(rng.sample(words, len(words))) for words in sentences],
        "one word repeated": [" ".join([rng.choice(words)] * len(words)) for words in sentences],
    }
    if bench.unseen_text:
        texts["unseen text"] = _read_lines(bench.unseen_text)[::_UNSEEN_STRIDE][:_NUM_SAMPLED_LINES]
    return texts


def _log_probs(scores: list[nce_lm.Score]) -> NDArray[np.float64]:
    return np.array([score.log_prob for score in scores])


def _score_file(model: nce_lm.Model, path: Path) -> NDArray[np.float64]:
    return _log_probs(model.score(_read_lines(path)))


def _describe_log_z_errors(model: nce_lm.Model, lines: list[str]) -> str:
    """Give each estimate's relative error in the text's perplexity, and its spread over lines."""
    exact_scores = model.score(lines, log_z="exact")
    num_tokens = np.array([score.tokens for score in exact_scores])
    results = []
    for log_z in ("shortlist", "learnt"):
        errors = _log_probs(exact_scores) - _log_probs(model.score(lines, log_z=log_z))
        text_error = np.expm1(errors.sum() / num_tokens.sum())
        line_errors = np.expm1(errors / num_tokens)
        results.append(f"{log_z} {text_error:+.2%}, a line's sd {line_errors.std():.1%}")
    return "; ".join(results)


def _describe_rankings(bench: Bench, lines: list[str], score_file: FileScorer) -> str:
    """Say how often real lines beat their swapped copies and gibberish, token for token."""

    def log_prob_per_token(text: list[str]) -> NDArray[np.float64]:
        num_tokens = [len(line.split()) + 1 for line in text]
        return score_file(bench.write_lines("judged", text)) / num_tokens

    rng = random.Random(0)
    original_lines, swapped_lines = _swap_adjacent_words(rng, lines)
    original = log_prob_per_token(original_lines)
    swapped = log_prob_per_token(swapped_lines)
    gibberish = log_prob_per_token(_make_gibberish(rng))
    return (
        f"prefers the original to a swap in {np.mean(original > swapped):.1%} of "
        f"{len(original):,} pairs; {np.mean(original > gibberish.max()):.1%} of lines beat the "
        f"best of {_NUM_GIBBERISH_LINES} invented ones"
    )


def _swap_adjacent_words(rng: random.Random, lines: list[str]) -> tuple[list[str], list[str]]:
    """Return the lines that a swap of two neighbours can change, and a changed copy of each."""
    originals = []
    swapped = []
    for line in lines:
        words = line.split()
        positions = [index for index in range(len(words) - 1) if words[index] != words[index + 1]]
        if not positions:
            continue
        originals.append(" ".join(words))
        position = rng.choice(positions)
        words[position], words[position + 1] = words[position + 1], words[position]
        swapped.append(" ".join(words))
    return originals, swapped


def _make_gibberish(rng: random.Random) -> list[str]:
    def make_word() -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=_GIBBERISH_WORD_LENGTH))

    lengths = islice(cycle(_GIBBERISH_LINE_LENGTHS), _NUM_GIBBERISH_LINES)
    return [" ".join(make_word() for _ in range(length)) for length in lengths]

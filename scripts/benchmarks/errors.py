"""how far each `--log-z` is from the exact scores, and how well the scores decide"""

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
from benchmarks import kenlm, quality
from benchmarks.harness import Bench, show


def run(bench: Bench) -> None:
    logging.getLogger("nce_lm").setLevel(logging.ERROR)  # of gibberish, as intended
    rng, lines = random.Random(0), _lines_of(bench.test)
    rows = [line.split() for line in lines[:500]]
    texts = {
        "test text": lines,
        "shuffled words": [" ".join(rng.sample(row, len(row))) for row in rows],
        "one word repeated": [" ".join([rng.choice(row)] * len(row)) for row in rows],
    }
    if bench.unseen:
        texts["unseen text"] = _lines_of(bench.unseen)[::200][:500]
    for name, trained in quality.scoring_models(bench).items():
        model = nce_lm.load(trained.report["run"])
        for label, text in texts.items():
            exact = model.score(text, log_z="exact")
            tokens, figures = np.array([score.tokens for score in exact]), []
            for log_z in ("shortlist", "learnt"):
                errors = _log_probs(exact) - _log_probs(model.score(text, log_z=log_z))
                whole, each = np.expm1(errors.sum() / tokens.sum()), np.expm1(errors / tokens)
                figures.append(f"{log_z} {whole:+.2%}, a line's sd {each.std():.1%}")
            show(f"{name}, {label}", "; ".join(figures))
        show(name, _decisions(bench, lines, partial(_judged, model)))
    if kenlm.is_installed():
        peer = quality.peer_model(bench)
        show("KenLM", _decisions(bench, lines, lambda path: np.array(peer.log10_probs(path))))


def _lines_of(path: Path) -> list[str]:
    return [line for line in path.read_text("utf-8").split("\n") if line.split()]


def _log_probs(scores: list[nce_lm.Score]) -> NDArray[np.float64]:
    return np.array([score.log_prob for score in scores])


def _judged(model: nce_lm.Model, path: Path) -> NDArray[np.float64]:
    return _log_probs(model.score(_lines_of(path)))


def _decisions(bench: Bench, lines: list[str], judge: Callable[[Path], NDArray[np.float64]]) -> str:
    rng, originals, swapped = random.Random(0), [], []
    for words in map(str.split, lines):
        if places := [at for at in range(len(words) - 1) if words[at] != words[at + 1]]:
            at = rng.choice(places)
            originals.append(" ".join(words))
            swapped.append(" ".join([*words[:at], words[at + 1], words[at], *words[at + 2 :]]))
    invented = [
        " ".join("".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(length))
        for length in islice(cycle(range(3, 30)), 100)
    ]
    texts = originals, swapped, invented
    real, broken, gibberish = (
        judge(bench.write("judged", text)) / [len(line.split()) + 1 for line in text]
        for text in texts
    )
    return (
        f"prefers the original to a swap in {np.mean(real > broken):.1%} of {len(real):,} pairs; "
        f"{np.mean(real > gibberish.max()):.1%} of lines beat the best of 100 invented ones"
    )

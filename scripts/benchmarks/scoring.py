"""`score`: its speed, its errors and its decisions, with the model of the quality section"""

import logging
import random
import statistics
import string
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks import kenlm, quality
from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm.config.schema import InputConfig
from nce_lm.engine.scoring import Engine, Scorer
from nce_lm.pipelines.score import Pipeline, score
from nce_lm.text.sources import find_sources

_LONG_TOKENS = 1_000_000


def run(bench: Bench) -> None:
    logging.getLogger("nce_lm").setLevel(logging.ERROR)  # of gibberish and of `mean`, as intended
    trained = quality.default_model(bench)
    folder = Path(trained.report["run"])
    engine = bench.load(trained)
    peer = quality.peer_model(bench) if kenlm.is_installed() else None
    lines = [line for line in bench.test.read_text("utf-8").split("\n") if line.split()]
    tokens = sum(len(line.split()) + 1 for line in lines)
    copies = -(-_LONG_TOKENS // tokens)
    long, one = _write(bench, "long", lines * copies), _write(bench, "one", lines[:1])

    speeds = {}
    for log_z in ("exact", "shortlist", "mean"):
        log10, seconds = _score(engine, _write(bench, "test", lines), log_z)
        perplexity, speeds[log_z] = 10 ** (-log10.sum() / tokens), tokens / seconds
        show(
            f"--log-z {log_z}",
            f"{speeds[log_z]:,.0f} tokens/s, {speeds[log_z] / speeds['exact']:.1f}x exact; "
            f"perplexity {perplexity / trained.report['test']['perplexity'] - 1:+.3%} from eval's",
        )
    network, batch = _fastest_network(bench, engine)
    ours, bare = bench.seconds_in_turns(lambda: _score(engine, long, "mean"), network)
    ours, bare = copies * tokens / ours, batch / bare
    show("--log-z mean, on a long text", f"{ours:,.0f} tokens/s")
    show("the bare network, at its best", f"{bare:,.0f} tokens/s; mean reaches {ours / bare:.0%}")
    if peer:
        longer = _write(bench, "longer", lines * copies * 10)
        seconds = peer.query(longer).seconds - peer.query(one).seconds
        show("KenLM's query", f"{10 * copies * tokens / seconds:,.0f} tokens/s")
    else:
        show("KenLM's query", kenlm.MISSING)

    commands = [*NCE_LM, "score", "-m", folder], [sys.executable, "-c", "import torch"]
    rounds = [[execute(command, one).seconds for command in commands] for _ in range(7)]
    ours, bare = map(statistics.median, zip(*rounds, strict=True))
    show("one line, with start-up", f"{ours:.2f} s, {ours / bare:.2f}x `import torch`")

    judges = {"nce-lm": lambda path: _score(engine, path, engine.default_log_z)[0]}
    if peer:
        judges["KenLM"] = lambda path: np.array(peer.log10_probs(path))
    for name, judge in judges.items():
        show(name, _decisions(bench, lines, judge))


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
        judge(_write(bench, "judged", text)) / [len(line.split()) + 1 for line in text]
        for text in texts
    )
    return (
        f"prefers the original to a swap in {np.mean(real > broken):.1%} of {len(real):,} pairs; "
        f"{np.mean(real > gibberish.max()):.1%} of lines beat the best of 100 invented ones"
    )


def _score(engine: Engine, text: Path, log_z: str) -> tuple[NDArray[np.float64], float]:
    """The printed scores, and the seconds from the text to them."""
    pipeline = Pipeline(find_sources([text]), InputConfig(), Scorer(engine, log_z))
    printed: list[bytes] = []
    start = time.perf_counter()
    score(pipeline, "log10", "", printed.append)
    seconds = time.perf_counter() - start
    return np.array(b"".join(printed).split(), float), seconds


def _fastest_network(bench: Bench, engine: Engine) -> tuple[Callable[[], object], int]:
    """A forward pass over ready vectors, with no padding, and the tokens that it covers."""
    model, device = engine.model, engine.runtime.device

    def forward(window: int, sequences: int) -> tuple[Callable[[], object], int]:
        x = torch.randn(window, sequences, engine.run.config.model.dim, device=device) / 10
        starts = torch.zeros(window, sequences, dtype=torch.bool, device=device)
        return torch.no_grad()(lambda: model.network(x, starts, (), None)), window * sequences

    shapes = (32, 64), (32, 128), (16, 256), (32, 256), (32, 1024)
    passes = [forward(*shape) for shape in shapes]
    return max(passes, key=lambda call: call[1] / bench.seconds_per_call(call[0]))


def _write(bench: Bench, name: str, lines: list[str]) -> Path:
    (path := bench.scratch / f"{name}.txt").write_text("\n".join(lines) + "\n", "utf-8")
    return path

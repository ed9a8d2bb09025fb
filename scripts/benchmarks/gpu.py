"""tokens a second and peak memory on generated text, with the network for a billion words"""

import gc
from collections.abc import Callable

import torch

from benchmarks.harness import Bench, show
from benchmarks.throughput import SOFTMAXES, Peer, peer_stepper, speeds_of
from benchmarks.vocabulary_size import zipf_corpus
from nce_lm.base import units
from nce_lm.config.schema import Config
from nce_lm.lm.training.learner import batch_tokens
from nce_lm.lm.training.plan import make_plan
from nce_lm.text.preparation import Corpus

_SIZES = 50_000, 250_000, 1_000_000
_TOKENS = 10**9
_STEPS = 10  # between two waits for the device


def run(bench: Bench) -> None:
    if bench.runtime.is_cpu:
        show("every size", "skipped: torch finds no GPU")
        return
    plan = make_plan(bench.config, _TOKENS, _SIZES[-1], bench.runtime).config
    for size in _SIZES:
        compare(bench, zipf_corpus(bench, size), plan)


def compare(bench: Bench, corpus: Corpus, plan: Config) -> None:
    print(f"V = {len(corpus.vocabulary):,}, width {plan.model.dim}, k = {plan.noise.samples:,}")
    ours, figures = _measure(bench, bench.stepper(corpus, plan), batch_tokens(plan))
    show("  nce-lm", figures)
    for name, kind in SOFTMAXES.items():
        try:
            theirs, figures = _measure_peer(bench, corpus, plan, kind)
            show(f"  {name}", f"{figures}; nce-lm is {ours / theirs:.1f}x as fast")
        except torch.OutOfMemoryError:
            show(f"  {name}", "out of memory")


def _measure_peer(
    bench: Bench, corpus: Corpus, plan: Config, kind: type[Peer]
) -> tuple[float, str]:
    peer = kind(corpus, plan).to(bench.runtime.device)
    speeds = speeds_of(bench, corpus, peer)
    batch = max(speeds, key=speeds.__getitem__)
    return _measure(bench, peer_stepper(bench, corpus, peer, batch), batch)


def _measure(bench: Bench, step: Callable[[], object], batch: int) -> tuple[float, str]:
    gc.collect()  # the model before this one
    torch.cuda.reset_peak_memory_stats()
    speed = _STEPS * batch / bench.seconds_per_call(lambda: [step() for _ in range(_STEPS)])
    memory = units.size(torch.cuda.max_memory_allocated())
    return speed, f"{speed:,.0f} tokens/s at a batch of {batch:,}, peak {memory}"

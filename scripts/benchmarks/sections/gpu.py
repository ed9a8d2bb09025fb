"""Training speed and memory on a GPU, against torch's full and adaptive softmax.

It needs no corpus: the text is drawn by Zipf's law, with three sizes of vocabulary. All use the
network that the plan would choose for a billion words, and each peer gets its fastest batch size.
"""

import gc
from typing import NamedTuple

import torch

from benchmarks.harness import Bench
from benchmarks.peers import output_layers
from benchmarks.report import show
from benchmarks.training_steps import (
    Step,
    make_config,
    make_training_step,
    prepare_zipf_corpus,
    repeat_step,
)
from nce_lm.base import units
from nce_lm.config.schema import Config
from nce_lm.lm.training.learner import batch_tokens
from nce_lm.lm.training.plan import make_plan
from nce_lm.text.corpus import Corpus

TITLE = "tokens a second and peak memory on generated text, with the network for a billion words"

_VOCABULARY_SIZES = (50_000, 250_000, 1_000_000)
_PLANNED_TOKENS = 10**9
_STEPS_PER_TIMING = 10  # between two waits for the device


class Throughput(NamedTuple):
    tokens_per_second: float
    batch_size: int  # tokens
    peak_memory: int  # bytes on the GPU

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_second:,.0f} tokens/s at a batch of {self.batch_size:,}, "
            f"peak {units.format_size(self.peak_memory)}"
        )


def run(bench: Bench) -> None:
    if bench.runtime.is_cpu:
        show("every size", "skipped: torch finds no GPU")
        return
    config = make_config(bench)
    plan = make_plan(config, _PLANNED_TOKENS, max(_VOCABULARY_SIZES), bench.runtime).config
    for size in _VOCABULARY_SIZES:
        _compare(bench, prepare_zipf_corpus(bench, size), plan)


def _compare(bench: Bench, corpus: Corpus, plan: Config) -> None:
    print(f"V = {len(corpus.vocabulary):,}, width {plan.model.dim}, k = {plan.noise.samples:,}")
    ours = _measure(bench, make_training_step(bench, corpus, plan), batch_tokens(plan))
    show("  nce-lm", str(ours))
    for name, peer_class in output_layers.SOFTMAXES.items():
        try:
            theirs = _measure_peer(bench, corpus, plan, peer_class)
        except torch.OutOfMemoryError:
            show(f"  {name}", "out of memory")
            continue
        ratio = ours.tokens_per_second / theirs.tokens_per_second
        show(f"  {name}", f"{theirs}; nce-lm is {ratio:.1f}x as fast")


def _measure_peer(
    bench: Bench, corpus: Corpus, plan: Config, peer_class: type[output_layers.PeerModel]
) -> Throughput:
    peer = peer_class(corpus, plan).to(bench.runtime.device)
    speeds = output_layers.measure_speed_by_batch_size(bench, corpus, peer)
    batch_size = output_layers.fastest_batch_size(speeds)
    step = output_layers.make_peer_step(bench, corpus, peer, batch_size)
    return _measure(bench, step, batch_size)


def _measure(bench: Bench, step: Step, batch_size: int) -> Throughput:
    gc.collect()  # The model before this one must not count towards the peak.
    torch.cuda.reset_peak_memory_stats()
    seconds = bench.seconds_per_call(repeat_step(step, _STEPS_PER_TIMING))
    speed = _STEPS_PER_TIMING * batch_size / seconds
    return Throughput(speed, batch_size, torch.cuda.max_memory_allocated())

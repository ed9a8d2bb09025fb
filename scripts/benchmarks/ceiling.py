"""FLOP/s of training and of exact `eval`, as shares of a large matrix product's"""

import statistics
from collections.abc import Callable

import torch

from benchmarks import quality
from benchmarks.harness import NCE_LM, Bench, execute, show
from nce_lm.config.schema import Config, updated
from nce_lm.devices.runtime import Runtime
from nce_lm.io.files import find_sources
from nce_lm.lm.nn.shapes import network_weights
from nce_lm.lm.scoring.evaluation import evaluate
from nce_lm.lm.training.learner import batch_tokens
from nce_lm.nce.noise import NOISES, Statistics

_WIDTHS = 64, 128, 256, 512


def run(bench: Bench) -> None:
    trained = quality.default_model(bench)
    report, engine, sources = trained.report, bench.load(trained), find_sources([bench.test])
    plan, size = engine.run.config, len(engine.run.vocabulary)
    flops = 2 * (network_weights(plan.model) + size * plan.model.dim) * report["test"]["tokens"]
    rate, share = _against_products(
        bench, engine.runtime, lambda: evaluate(engine, sources, Config()), flops
    )
    whole = flops / execute([*NCE_LM, "eval", "-m", report["run"], bench.test]).seconds
    show(
        f"exact eval, width {plan.model.dim}",
        f"{rate / 1e9:.0f} GFLOP/s, {share:.0%}; with start-up, {share * whole / rate:.0%}",
    )

    corpus = bench.prepare(bench.train)
    noise = NOISES["unigram"](Statistics(corpus.unigram), plan.noise, bench.runtime.device)
    targets = torch.zeros(1, dtype=torch.long, device=bench.runtime.device)
    columns = statistics.mean(len(noise(targets, None, None).words) for _ in range(20))
    for dim in _WIDTHS:
        wide = updated(plan, {"model.dim": dim})
        each = 6 * (network_weights(wide.model) + columns * dim)
        step = bench.stepper(corpus, wide)
        rate, share = _against_products(bench, bench.runtime, step, each * batch_tokens(plan))
        show(
            f"training, width {dim}",
            f"{rate / each:,.0f} tokens/s, {rate / 1e9:.0f} GFLOP/s, {share:.0%}",
        )


def _against_products(
    bench: Bench, runtime: Runtime, work: Callable[[], object], flops: float
) -> tuple[float, float]:
    side = 3072 if runtime.is_cpu else 16384
    matrix = torch.randn(side, side, device=runtime.device).to(runtime.dtype)
    ours, product = bench.seconds_in_turns(work, lambda: matrix @ matrix)
    return flops / ours, flops / ours / (2 * side**3 / product)

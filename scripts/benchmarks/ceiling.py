"""FLOP/s of training and of exact `eval`, as shares of a large matrix product's"""

import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import quality
from benchmarks.harness import NCE_LM, Bench, execute, show

_WIDTHS = 64, 128, 256, 512


def run(bench: Bench) -> None:
    report = quality.default_model(bench).report
    stored, sources = StoredRun(Run(Path(report["run"])), RuntimeConfig()), [bench.test]
    plan, size = stored.trained.config, len(stored.trained.vocabulary)
    flops = 2 * (network_weights(plan) + size * plan.model.dim) * report["test"]["tokens"]
    rate, share = _against_products(
        bench, stored.runtime, lambda: stored.evaluate(find_sources(sources), Config()), flops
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
        each = 6 * (network_weights(wide) + columns * dim)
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

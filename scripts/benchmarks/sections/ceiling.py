"""How near exact evaluation and training come to the machine's arithmetic limit.

The limit is the FLOP/s of a large `torch.matmul`, which is timed in turns with our work. Our FLOPs
count only the matrix products of the network and of the output layer.
"""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

import nce_lm
from benchmarks import models
from benchmarks.commands import NCE_LM, run_command
from benchmarks.harness import Bench, TrainedModel
from benchmarks.report import show
from benchmarks.training_steps import make_training_step, prepare_benchmark_corpus
from nce_lm.config.keys import with_settings
from nce_lm.config.loading import read_settings
from nce_lm.config.schema import Config, RuntimeConfig
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.devices.torch_setup import choose_runtime
from nce_lm.lm.nn.architectures import count_network_weights
from nce_lm.lm.training.learner import batch_tokens
from nce_lm.nce.noise import NOISES, CorpusStatistics
from nce_lm.text.corpus import Corpus

TITLE = "FLOP/s of training and of exact `eval`, as shares of a large matrix product's"

_WIDTHS = (64, 128, 256, 512)
_FORWARD_FLOPS_PER_WEIGHT = 2  # a multiplication and an addition, for each token
_TRAINING_FLOPS_PER_WEIGHT = 6  # The backward pass has two products for each forward one.
_CPU_MATRIX_SIDE = 3072
_GPU_MATRIX_SIDE = 16_384


class Rate(NamedTuple):
    flops_per_second: float
    fraction_of_limit: float

    def __str__(self) -> str:
        return f"{self.flops_per_second / 1e9:.0f} GFLOP/s, {self.fraction_of_limit:.0%}"


def run(bench: Bench) -> None:
    trained = models.default_model(bench)
    plan = with_settings(Config(), read_settings(trained.folder / "config.yaml"))
    _show_evaluation(bench, trained, plan)
    _show_training(bench, plan)


def _show_evaluation(bench: Bench, trained: TrainedModel, plan: Config) -> None:
    """Show the rate of exact evaluation, which scores the whole vocabulary at each token."""
    assert plan.model.dim
    runtime = choose_runtime(RuntimeConfig())  # as for `nce-lm eval`, and not for training
    model = nce_lm.load(trained.folder, device=runtime.device.type)
    num_weights = count_network_weights(plan.model) + len(model.tokens) * plan.model.dim
    flops = _FORWARD_FLOPS_PER_WEIGHT * num_weights * trained.report["test"]["tokens"]
    rate = _measure_rate(bench, runtime, lambda: model.evaluate(bench.test), flops)

    command_seconds = run_command([*NCE_LM, "eval", "-m", trained.folder, bench.test]).seconds
    limit = rate.flops_per_second / rate.fraction_of_limit
    show(
        f"exact eval, width {plan.model.dim}",
        f"{rate}; with start-up, {flops / command_seconds / limit:.0%}",
    )


def _show_training(bench: Bench, plan: Config) -> None:
    """Show the rate of training steps at each width, with the plan's other settings."""
    corpus = prepare_benchmark_corpus(bench, bench.train)
    num_noise_words = _mean_scored_noise_words(bench, corpus, plan)
    for dim in _WIDTHS:
        resized = with_settings(plan, {"model.dim": dim})
        num_weights = count_network_weights(resized.model) + num_noise_words * dim
        flops_per_token = _TRAINING_FLOPS_PER_WEIGHT * num_weights
        step = make_training_step(bench, corpus, resized)
        rate = _measure_rate(bench, bench.runtime, step, flops_per_token * batch_tokens(plan))
        tokens_per_second = rate.flops_per_second / flops_per_token
        show(f"training, width {dim}", f"{tokens_per_second:,.0f} tokens/s, {rate}")


def _mean_scored_noise_words(bench: Bench, corpus: Corpus, plan: Config) -> float:
    """Estimate how many noise words a step scores, from some draws of torch's unigram noise.

    On a GPU that is every draw. On a CPU a word that is drawn twice is scored once, and the
    distinct words are padded to a round number. The padding is counted too.
    """
    device = bench.runtime.device
    noise = NOISES["unigram"](CorpusStatistics(corpus.unigram), plan.noise, device)
    targets = torch.zeros(1, dtype=torch.long, device=device)  # The draws do not depend on it.
    draws = [noise(targets, previous=None, generator=None) for _ in range(20)]
    return statistics.mean(len(draw.words) for draw in draws)


def _measure_rate(
    bench: Bench, runtime: TorchRuntime, work: Callable[[], object], flops: float
) -> Rate:
    """Time work of so many FLOPs in turns with a matrix product in the runtime's precision."""
    side = _CPU_MATRIX_SIDE if runtime.is_cpu else _GPU_MATRIX_SIDE
    matrix = torch.randn(side, side, device=runtime.device).to(runtime.dtype)
    work_seconds, product_seconds = bench.seconds_per_call_in_turns(work, lambda: matrix @ matrix)
    flops_per_second = flops / work_seconds
    limit = 2 * side**3 / product_seconds
    return Rate(flops_per_second, flops_per_second / limit)

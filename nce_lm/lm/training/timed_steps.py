"""Times a few of torch's training steps on made-up tokens, so that a plan can meet a time limit.

`speed.py` estimates a step from its arithmetic. On a GPU that can be far off, since launching
kernels and moving memory may each take longer than the arithmetic does.
"""

import numpy as np
import torch

from nce_lm.base.arrays import Doubles
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import best_time
from nce_lm.devices.torch_runtime import TorchRuntime
from nce_lm.lm.nn.architectures import GateShape
from nce_lm.lm.nn.model import Batch, TorchModel
from nce_lm.lm.training.graphs import make_step_function
from nce_lm.lm.training.step import TorchStep
from nce_lm.nce.distributions import log_uniform_distribution
from nce_lm.nce.noise import CorpusStatistics

# The host queues this many steps before it waits for a GPU, as it runs ahead in training too.
_GPU_STEPS_PER_TIMING = 4
_RATE_FACTOR = 0.0  # The weights need not learn, and so cannot diverge.


def time_step(config: Config, vocabulary_size: int, runtime: TorchRuntime) -> float:
    """Return the seconds of one step with those settings, on a runtime that has one rank."""
    unigram = log_uniform_distribution(np.ones(vocabulary_size), power=1)  # Zipf's law
    model = TorchModel(config.model, unigram, config.train.seed).to(runtime.device)
    model.configure_gamma(config.objective)
    no_bigrams = (np.zeros(0, np.int64), np.zeros(0, np.int64))
    step = TorchStep(model, CorpusStatistics(unigram, no_bigrams), config, runtime)
    batch = _make_up_batch(config, unigram, runtime)
    take_step = make_step_function(step, config)
    num_steps = 1 if runtime.is_cpu else _GPU_STEPS_PER_TIMING

    def take_steps() -> None:
        for _ in range(num_steps):
            take_step(batch, _RATE_FACTOR)
        runtime.synchronize()

    return best_time(take_steps) / num_steps


def _make_up_batch(config: Config, unigram: Doubles, runtime: TorchRuntime) -> Batch:
    assert config.train.window and config.train.sequences
    shape = (config.train.window, config.train.sequences)
    words = np.random.default_rng(0).choice(len(unigram), shape, p=unigram)
    inputs = targets = torch.from_numpy(words)
    starts_history = torch.zeros(shape, dtype=torch.bool)
    tensors = [inputs, starts_history, targets]
    if config.model.ngrams:
        num_gate_features = sum(GateShape.of(config.model).feature_widths)
        tensors.append(torch.zeros(*shape, num_gate_features))
    return Batch(*map(runtime.pinned, tensors))

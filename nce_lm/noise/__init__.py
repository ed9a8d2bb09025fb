"""Distributions that can draw words and give their own log-probabilities."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from nce_lm.config.schema import NoiseConfig
from nce_lm.noise.base import Noise
from nce_lm.noise.log_uniform import LogUniform
from nce_lm.noise.uniform import Uniform
from nce_lm.noise.unigram import Unigram

__all__ = ["NOISES", "Noise"]

NOISES: dict[str, Callable[[NDArray[np.float64], NoiseConfig, torch.device], Noise]] = {
    "unigram": Unigram,
    "uniform": Uniform,
    "log-uniform": LogUniform,
}

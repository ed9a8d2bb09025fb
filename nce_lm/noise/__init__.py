"""Distributions that can draw words and give their own log-probabilities."""

from nce_lm.noise.base import Draws, Noise, Statistics
from nce_lm.noise.batch import Batch
from nce_lm.noise.bigram import Bigram
from nce_lm.noise.log_uniform import LogUniform
from nce_lm.noise.uniform import Uniform
from nce_lm.noise.unigram import Unigram

__all__ = ["NOISES", "Draws", "Noise", "Statistics"]

NOISES: dict[str, type[Noise]] = {
    "unigram": Unigram,
    "uniform": Uniform,
    "log-uniform": LogUniform,
    "bigram": Bigram,
    "batch": Batch,
}

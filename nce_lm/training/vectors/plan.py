"""Fits the settings that the user left open, and works out what follows from them for each word."""

import numpy as np
from numpy.typing import NDArray

from nce_lm import units
from nce_lm.config.schema import Config
from nce_lm.config.settings import settled
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.runtime.device import Runtime

MAX_DIM = 2048  # the kernel is unrolled for its width, and would take minutes to compile

# More passes than this add nothing, however much time there is.
_USEFUL_EPOCHS = 100
_FEWEST_STEPS = 100  # so that the rate falls smoothly
_THREAD_TOKENS = 1 << 18  # in a step: a fraction of a second
_ACCELERATOR_TOKENS = 1 << 21
# A row that is seen this often in an epoch learns at the rate itself.
_PIVOT_COUNT = 500
_RATE_POWER, _MOST_RATE = 0.4, 3.0


def make_plan(config: Config, tokens: int, runtime: Runtime, *, is_further: bool = False) -> Config:
    is_cbow = config.vectors.arch == "cbow"
    usual_epochs = min(max(round(5 * (16e6 / tokens) ** 0.4), 1), 30)
    epochs = config.train.epochs or (_USEFUL_EPOCHS if config.train.time else usual_epochs)
    most = _THREAD_TOKENS * runtime.threads if runtime.is_cpu else _ACCELERATOR_TOKENS
    plan = settled(
        config,
        {
            "model.dim": 100,
            "train.epochs": epochs,
            "train.row_learning_rate": (0.1 if is_cbow else 0.05) * (0.3 if is_further else 1),
            "noise.samples": 5,
            "vectors.draws": max(16 if is_cbow else 32, 2 * (config.noise.samples or 0)),
            "vectors.context_weight": 0 if config.vectors.subwords else 1 if is_cbow else 0.4,
            "vectors.subsample": 1e-4,
            "vectors.step_tokens": min(max(int(epochs * tokens / _FEWEST_STEPS), 64), most),
        },
    )
    if (plan.model.dim or 0) > MAX_DIM:
        raise ConfigError(f"word vectors can have at most {MAX_DIM:,} dimensions. Lower --dim.")
    return plan


def refuse_if_too_large(rows: int, dim: int, runtime: Runtime) -> None:
    """The tables are copied to be saved."""
    if (needed := 2 * 4 * rows * dim) > (memory := runtime.free_memory()):
        raise NceLmError(
            f"training would need about {units.size(needed)} of memory for {rows:,} rows of "
            f"{dim:,} dimensions, and there is {units.size(memory)}. Lower --dim or --max-vocab."
        )


def keep_probabilities(counts: NDArray[np.int64], threshold: float) -> NDArray[np.float64]:
    """word2vec's subsampling. A threshold of 0 keeps every word."""
    if not threshold:
        return np.ones(len(counts))
    ratios: NDArray[np.float64] = threshold * counts.sum() / np.maximum(counts, 1)
    return (np.sqrt(ratios) + ratios).clip(max=1)


def rate_factors(counts: NDArray[np.float64]) -> NDArray[np.float32]:
    """A rare row has few steps to get there, and a frequent one has many to average over."""
    return np.minimum(_MOST_RATE, (_PIVOT_COUNT / (counts + 1)) ** _RATE_POWER).astype(np.float32)

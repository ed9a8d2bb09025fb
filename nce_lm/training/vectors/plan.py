"""Fits the settings that the user left open to the corpus, the device and the budget."""

import numpy as np
from numpy.typing import NDArray

from nce_lm.config.schema import Config
from nce_lm.config.settings import settled
from nce_lm.errors import ConfigError
from nce_lm.runtime.device import Runtime
from nce_lm.training.vectors.problem import keep_probabilities

MAX_DIM = 2048  # the kernel is unrolled for its width, and would take minutes to compile

# More than this many times the usual passes add nothing, however much time there is.
_USEFUL_EPOCHS = 4
_FEWEST_STEPS = 100  # so that the rate falls smoothly
_THREAD_TOKENS = 1 << 18  # in a step: a fraction of a second
_ACCELERATOR_STEP_TOKENS = 1 << 21


def make_plan(
    config: Config, counts: NDArray[np.int64], runtime: Runtime, *, is_further: bool = False
) -> Config:
    """`counts` are the words' in the corpus. Vectors that are trained further should move less."""
    settings, tokens = config.vectors, int(counts.sum())
    if (config.model.dim or 0) > MAX_DIM:
        raise ConfigError(f"word vectors can have at most {MAX_DIM:,} dimensions. Lower --dim.")
    usual = min(max(round(5 * (16e6 / tokens) ** 0.4), 1), 30)
    epochs = config.train.epochs or (_USEFUL_EPOCHS * usual if config.train.time else usual)
    most = _THREAD_TOKENS * runtime.threads if runtime.is_cpu else _ACCELERATOR_STEP_TOKENS
    # A small corpus has no text to spare, and too little to hold its vectors up against decay.
    subsample = settings.subsample
    if subsample is None:
        subsample = min(max(300 / tokens, 1e-4), 1)
    kept = float(counts @ keep_probabilities(counts, subsample))
    is_cbow = settings.arch == "cbow"
    decay = (6 if is_cbow else 2 * (settings.window + 1)) * min(kept / 5e5, 1) ** 0.75
    rounded = {
        "train.row_learning_rate": (0.15 if is_cbow else 0.05) * (0.3 if is_further else 1),
        "vectors.subsample": subsample,
        "vectors.weight_decay": 0
        if is_further
        else min(decay, 24) / (4 if settings.subwords else 1),
    }
    exact = {
        "model.dim": 100,
        "train.epochs": epochs,
        "noise.samples": 5,
        "vectors.context_weight": int(is_cbow and not settings.subwords),
        "vectors.draws": min(max(32, 2 * (config.noise.samples or 0)), 512),
        "vectors.step_tokens": min(max(int(epochs * tokens / _FEWEST_STEPS), 64), most),
    }
    return settled(config, {key: f"{value:.3g}" for key, value in rounded.items()} | exact)


def refuse_if_too_large(rows: int, dim: int, runtime: Runtime) -> None:
    """The tables are copied to be saved."""
    what = f"{rows:,} rows of {dim:,} dimensions"
    runtime.refuse_if_over_memory(2 * 4 * rows * dim, what, "--dim or --max-vocab")

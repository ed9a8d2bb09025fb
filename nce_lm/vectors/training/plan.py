"""Makes the *plan*: the user's settings, with a value chosen for each one that was left open.

The defaults depend on the size of the corpus. They were tuned on half of the items (every second
one) of the analogy and similarity sets under "Word vectors" in docs/performance.md.
"""

from nce_lm.base.arrays import Integers
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option
from nce_lm.config.keys import fill_open_settings
from nce_lm.config.schema import Config, VectorsConfig
from nce_lm.devices.runtime import Runtime
from nce_lm.training.rules import PowerLaw, round_to_three_figures
from nce_lm.vectors.training.sampling import keep_probabilities

MAX_DIM = 2048

_DEFAULT_DIM = 100
_DEFAULT_NOISE_RATIO = 5
_LEARNING_RATES = {"skipgram": 0.05, "cbow": 0.15}

# 5 · (tokens / 16 million)^-0.4, between 4 and 30.
_EPOCHS = PowerLaw(5, {"tokens": (16e6, -0.4)}, low=4, high=30)
# With only a time limit, training stops at this many times the usual epochs. More add nothing.
_USEFUL_EPOCH_MULTIPLE = 4

# After --init-from, new words learn quickly among words that are already settled.
_MAX_GROWING_EPOCHS = 5
_GROWING_DECAY = 4

# A small corpus has no text to spare, so less of it is dropped: the subsampling threshold is 1e-4
# from 3 million tokens up, and rises in inverse proportion below that.
_SUBSAMPLE = PowerLaw(1e-4, {"tokens": (3e6, -1)}, low=1e-4, high=1)

# A small corpus also has too little text to hold its vectors up against weight decay. So the decay
# is multiplied by (tokens kept by subsampling / 500,000)^0.75, if that is under 1.
_DECAY_FRACTION = PowerLaw(1, {"kept": (5e5, 0.75)}, high=1)
_CBOW_DECAY = 6
_SKIPGRAM_DECAY_PER_PAIR = 2
_MAX_DECAY = 24
_SUBWORD_DECAY_DIVISOR = 4

# A block draws twice as many noise words as each pair is weighed against, within these bounds.
_MIN_DRAWS = 32
_MAX_DRAWS = 512

_MIN_STEPS = 100  # The learning rate changes between steps, and should fall smoothly.
_MIN_STEP_TOKENS = 64
_MAX_STEP_TOKENS_PER_THREAD = 1 << 18  # So many take a fraction of a second.
_MAX_GPU_STEP_TOKENS = 1 << 21


def plan_vectors(
    config: Config, counts: Integers, runtime: Runtime, *, is_growing: bool = False
) -> Config:
    """Return the plan for a corpus with these word counts. `is_growing` is for --init-from."""
    if (config.model.dim or 0) > MAX_DIM:
        raise ConfigError(
            f"word vectors can have at most {MAX_DIM:,} dimensions. Lower {option('--dim')}.",
            setting="model.dim",
        )
    settings = config.vectors
    num_tokens = int(counts.sum())
    epochs = config.train.epochs or _default_epochs(config, num_tokens, is_growing)
    subsample = settings.subsample
    if subsample is None:
        subsample = _SUBSAMPLE(tokens=num_tokens)
    kept_tokens = float(counts @ keep_probabilities(counts, subsample))
    adds_context_rows = settings.arch == "cbow" and not settings.subwords

    rounded_defaults = {
        "train.row_learning_rate": _LEARNING_RATES[settings.arch],
        "vectors.subsample": subsample,
        "vectors.weight_decay": _default_weight_decay(settings, kept_tokens, is_growing),
    }
    exact_defaults = {
        "model.dim": _DEFAULT_DIM,
        "train.epochs": epochs,
        "noise.samples": _DEFAULT_NOISE_RATIO,
        "vectors.context_weight": 1 if adds_context_rows else 0,
        "vectors.draws": min(max(2 * (config.noise.samples or 0), _MIN_DRAWS), _MAX_DRAWS),
        "vectors.step_tokens": _default_step_tokens(epochs * num_tokens, runtime),
    }
    return fill_open_settings(config, round_to_three_figures(rounded_defaults) | exact_defaults)


def _default_epochs(config: Config, num_tokens: int, is_growing: bool) -> int:
    epochs = round(_EPOCHS(tokens=num_tokens))
    if is_growing:
        epochs = min(epochs, _MAX_GROWING_EPOCHS)
    if config.train.time:
        epochs *= _USEFUL_EPOCH_MULTIPLE
    return epochs


def _default_weight_decay(settings: VectorsConfig, kept_tokens: float, is_growing: bool) -> float:
    decay: float
    if is_growing:
        decay = _GROWING_DECAY
    elif settings.arch == "cbow":
        decay = _CBOW_DECAY * _DECAY_FRACTION(kept=kept_tokens)
    else:
        pairs_per_word = settings.window + 1  # The sum of the weights of a word's neighbours.
        decay = _SKIPGRAM_DECAY_PER_PAIR * pairs_per_word * _DECAY_FRACTION(kept=kept_tokens)
    decay = min(decay, _MAX_DECAY)
    return decay / _SUBWORD_DECAY_DIVISOR if settings.subwords else decay


def _default_step_tokens(total_tokens: float, runtime: Runtime) -> int:
    if runtime.is_cpu:
        limit = _MAX_STEP_TOKENS_PER_THREAD * runtime.threads
    else:
        limit = _MAX_GPU_STEP_TOKENS
    return min(max(int(total_tokens / _MIN_STEPS), _MIN_STEP_TOKENS), limit)

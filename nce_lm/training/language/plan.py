"""Fits the settings that the user left open to the corpus, the device and the budget."""

import math
from dataclasses import dataclass

from nce_lm import units
from nce_lm.config.schema import Config, seconds_in
from nce_lm.config.settings import settled, updated, value_of
from nce_lm.errors import ConfigError
from nce_lm.models.language_model import NETWORKS
from nce_lm.runtime.device import Runtime
from nce_lm.training.language.costs import (
    BYTES_PER_NGRAM,
    SECONDS_PER_NGRAM,
    Speed,
    counted_ngrams,
    refuse_if_too_large,
)

# Below the first, a step is mostly fixed costs, so a narrower model saves little time.
_WIDTHS = 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024
_ACCELERATOR_WIDTHS = 128, 256, 384, 512, 768, 1024, 1536, 2048  # whole tensor-core tiles
_WINDOW = 32
_ORDER = 5
# The most keeps the counts to about half a gigabyte, however long the corpus.
_FEWEST_COUNTED, _MOST_COUNTED = 1_000_000, 20_000_000
# More passes than this only learn a corpus by heart, however much time there is.
_USEFUL_EPOCHS = 40


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left open
    epochs: float  # an estimate under a time limit
    seconds: float  # an estimate
    validations: int
    hungriest: str  # the settings to lower if memory runs out

    def describe_budget(self) -> str:
        epochs = units.epochs(self.epochs)
        if self.epochs == self.config.train.epochs:
            return f"{epochs}, about {units.duration(self.seconds)}"
        return f"{self.config.train.time} in all, about {epochs}"


def make_plan(
    config: Config,
    tokens: int,
    vocabulary_size: int,
    runtime: Runtime,
    elapsed: float = 0.0,
    *,
    is_further: bool = False,
) -> Plan:
    """`elapsed` is how much of a time limit has gone. Without a limit, no timing has a say.

    A model that is trained further should keep what it knows.
    """
    speed, memory = Speed(runtime), runtime.memory()
    left = seconds_in(config.train.time) - elapsed if config.train.time else math.inf

    def fitted(epochs: float) -> Config:
        counted = _with_counts(config, tokens, min(epochs, 1) * tokens, left / 2, memory / 4)
        return _fitted(counted, tokens, vocabulary_size, epochs, runtime, memory, is_further)

    def seconds(epochs: float) -> float:
        plan = fitted(epochs)
        counting = SECONDS_PER_NGRAM * counted_ngrams(plan, tokens)
        return counting + speed.training(plan, vocabulary_size, epochs * tokens)

    most = config.train.epochs
    if most is None:
        most = _USEFUL_EPOCHS if config.train.time else _default_epochs(config, tokens)
        most = max(most // 8, 1) if is_further else most
    epochs = most
    while (needed := seconds(epochs)) > left and epochs * tokens > 1000:
        epochs *= 0.5 if needed > 20 * left else 0.95
    plan = updated(fitted(epochs), {"train.epochs": most})
    hungriest = refuse_if_too_large(plan, tokens, vocabulary_size, runtime)
    trained = epochs * tokens
    validations = max(_clamp(trained / 500_000, 4, 20), min(trained / 20e6, 200))
    return Plan(plan, epochs, needed, round(validations), hungriest)


def _with_counts(config: Config, tokens: int, read: float, seconds: float, memory: float) -> Config:
    """Counts that fit in that time and memory, for a network that will `read` so many tokens.

    Short n-grams of much text are worth more than long ones of little.
    """
    affordable = min(seconds / SECONDS_PER_NGRAM, memory / BYTES_PER_NGRAM)
    wanted = min(tokens, config.train.counted_tokens or _MOST_COUNTED)
    lengths = int(_clamp(affordable / wanted, 2, _ORDER - 1))
    # Counts of a small part of a corpus have little to tell a network that reads far more of it.
    config = settled(config, {"model.ngrams": 0 if read > 10 * wanted else lengths + 1})
    if not (order := config.model.ngrams):
        return config
    counted = max(affordable / (order - 1), _FEWEST_COUNTED)
    counted = int(counted) if counted < wanted else _MOST_COUNTED
    return settled(config, {"train.counted_tokens": counted})


def _default_epochs(config: Config, tokens: int) -> float:
    of_a_million = 8 if config.model.ngrams == 0 else 5  # counts give a head start
    return _clamp(round(of_a_million * (1e6 / tokens) ** 0.7), 1, 20)


def _fitted(
    config: Config,
    tokens: int,
    vocabulary_size: int,
    epochs: float,
    runtime: Runtime,
    memory: int,
    is_further: bool,
) -> Config:
    def settle(key: str, choice: float) -> float:
        """The user's value for the key, or else the choice, to three figures if a fraction."""
        nonlocal config
        rounded = choice if isinstance(choice, int) else float(f"{choice:.3g}")
        config = settled(config, {key: rounded})
        return float(value_of(config, key))

    trained, passes = epochs * tokens, max(epochs, 1)
    network = NETWORKS[config.model.arch].defaults
    settle("model.layers", network.layers)
    if network.span:
        settle("model.span", network.span)
    dim = settle("model.dim", _width(trained, passes, memory / vocabulary_size, runtime))
    # A corpus is learnt by heart if it is seen often, by a model with many weights for each token.
    crowding = math.log1p(dim * (vocabulary_size + 10 * dim) / tokens)
    overfitting = max(crowding * math.log(passes) - 0.5, 0)
    gentleness = 0.3 if is_further else 1
    overfitting *= gentleness
    settle("model.dropout", min(0.065 * overfitting, 0.5))
    settle("train.activation_penalty", min(0.08 * overfitting, 0.5))
    shared = settle("noise.shared", config.noise.name != "bigram")
    if config.noise.name != "batch" and config.objective.name != "softmax":
        # In one pass, time is better spent on more text. After that, on more noise.
        many = 2048 if dim > 256 or not runtime.is_cpu else 512 if passes == 1 else 1024
        settle("noise.samples", many if shared else 25)

    window = settle("train.window", _WINDOW)
    ranks, fewest = runtime.ranks.count, 2 if config.noise.name == "batch" else 1
    batch = _batch(trained, bool(config.model.ngrams), runtime)
    each = max(fewest, round(batch / window / ranks))
    sequences = settle("train.sequences", each * ranks)
    if sequences % ranks or sequences < fewest * ranks:
        raise ConfigError(
            f"train.sequences is {sequences:.0f}, and {ranks} ranks need equal shares of at least "
            f"{fewest}. Set it to a multiple of {ranks}, or to null."
        )
    steps = max(trained / (window * sequences), 1)

    calm = gentleness * min(1, (2000 / steps) ** 0.25)
    if is_further:
        settle("train.weight_decay", 0.0)
        settle("train.row_weight_decay", 0.0)
    peak = 4.5e-3 if is_further else 9e-3
    rate = settle("train.learning_rate", peak * network.learning_rate * calm * (128 / dim) ** 0.5)
    row_rate = settle("train.row_learning_rate", 3e-2 * calm / passes**0.2)
    # Weight decay is set by the number of steps that it takes to forget an update.
    horizon = max(0.9 * steps / passes**0.5, 100)
    settle("train.weight_decay", min(1 / (rate * horizon), 10))
    settle("train.row_weight_decay", min(1 / (row_rate * horizon), 10))
    return config


def _width(trained: float, passes: float, bytes_per_word: float, runtime: Runtime) -> int:
    """About the width that does best in the time that it takes, if its table fits with ease."""
    ideal = 90 * (trained / 3e6) ** 0.25 * passes**0.2
    widths: tuple[int, ...] = _WIDTHS
    if not runtime.is_cpu:  # a step of a narrow network is all launches
        ideal, widths = 2.5 * ideal, _ACCELERATOR_WIDTHS
    fitting = [dim for dim in widths if 16 * dim < bytes_per_word]
    return min(fitting or _WIDTHS[:1], key=lambda dim: abs(math.log(dim / ideal)))


def _batch(trained: float, has_counts: bool, runtime: Runtime) -> int:
    """In tokens, over all ranks. An accelerator's is as large as still leaves enough steps."""
    ideal = 1024 * (trained / 5e6) ** 0.3
    if runtime.is_cpu:  # the gate adds to a step's fixed costs
        ideal = _clamp(ideal * (1.4 if has_counts else 1), 256, 8192)
    else:
        ranks = runtime.ranks.count
        ideal = _clamp(min(4 * ideal * ranks**0.5, trained / 2000), 256, 16384 * ranks)
    return int(2 ** round(math.log2(ideal)))


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)

"""Fits the settings that the user left open to the corpus, the device and the budget."""

import math
from dataclasses import dataclass

from nce_lm.base import units
from nce_lm.base.errors import ConfigError
from nce_lm.base.units import parse_duration
from nce_lm.config.keys import fill_open_settings, get_setting, with_settings
from nce_lm.config.schema import Config
from nce_lm.devices.runtime import Runtime
from nce_lm.lm.fitting.log_z_head import HeadPlan, plan_head
from nce_lm.lm.ngrams.counting import MAX_COUNTED_TOKENS
from nce_lm.lm.nn.architectures import ARCHITECTURES
from nce_lm.lm.training.core_learner import can_train_in_core
from nce_lm.lm.training.costs import (
    SECONDS_PER_NGRAM,
    SECONDS_TO_MERGE,
    Speed,
    counted_ngrams,
    refuse_if_too_large,
)
from nce_lm.lm.training.learner import batch_tokens
from nce_lm.nce.distributions import DEFAULT_UNSHARED_SAMPLES
from nce_lm.training.rules import PowerLaw, clamp, round_to_three_figures

# scripts/fit-plan fits these. The quantities are:
#   tokens       in the corpus
#   trained      the tokens to be trained on
#   passes       the epochs, or 1 if fewer
#   length       the steps over _SHORT_RUN, or 1 if fewer
#   overfitting  how readily the model could learn the corpus by heart
RULES = {
    "epochs": PowerLaw(5, {"tokens": (1e6, -0.7)}, 1, 20),
    "epochs-without-counts": PowerLaw(8, {"tokens": (1e6, -0.7)}, 1, 20),
    "width": PowerLaw(90, {"trained": (3e6, 0.25), "passes": (1, 0.2)}),
    # The most, where a time limit cuts the epochs short and the core trains.
    "timed-width": PowerLaw(36, {"trained": (1e6, 0.42), "passes": (1, 0.35)}),
    "batch": PowerLaw(1024, {"trained": (5e6, 0.3)}),  # in tokens
    "dropout": PowerLaw(0.065, {"overfitting": (1, 1)}, high=0.5),
    # An LSTM does better with more of that on its input, and less on its output.
    "lstm-input-dropout": PowerLaw(0.105, {"overfitting": (1, 1)}, high=0.6),
    "lstm-dropout": PowerLaw(0.036, {"overfitting": (1, 1)}, high=0.35),
    "activation-penalty": PowerLaw(0.08, {"overfitting": (1, 1)}, high=0.5),
    "rate": PowerLaw(9e-3, {"length": (1, -0.25), "dim": (128, -0.5)}),
    "row-rate": PowerLaw(3e-2, {"length": (1, -0.25), "passes": (1, -0.2)}),
    # The steps in which weight decay forgets an update.
    "horizon": PowerLaw(0.9, {"steps": (1, 1), "passes": (1, -0.5)}, low=100),
}

# On the rates and regularisers of a model that is trained further: it should keep what it knows.
FURTHER = 0.3

# Below the first, a step in torch is mostly fixed costs, so a narrower model saves little time.
_WIDTHS = 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024
_NARROW_WIDTHS = 16, 32, 48
_ACCELERATOR_WIDTHS = 128, 256, 384, 512, 768, 1024, 1536, 2048  # whole tensor-core tiles
_LONG_CORPUS, _MANY_WORDS = 50_000_000, 100_000  # of both, a width of 16 can hold too little
_WINDOW = 32
_TOKENS_PER_THREAD = 256  # in a batch, if that leaves enough steps
_COUNTING_SHARE = 0.7  # of a time limit, at most
_HEAD_TOKENS_PER_SECOND = 200_000  # of a time limit
_ORDER = 5
_FEWEST_COUNTED = 1_000_000
# More passes than this only learn a corpus by heart, however much time there is.
_USEFUL_EPOCHS = 40
_SHORT_RUN = 2000  # steps
_VALIDATION_TOKENS, _LONG_VALIDATION_TOKENS = 500_000, 20_000_000  # apart, up to 20 and 200 times


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left open
    epochs: float  # an estimate under a time limit
    seconds: float  # an estimate
    validations: int
    memory_settings: str  # those to lower if memory runs out
    head: HeadPlan
    head_seconds: float  # an estimate
    validation_seconds: float  # an estimate

    def describe_budget(self) -> str:
        epochs = units.format_epochs(self.epochs)
        if self.epochs == self.config.train.epochs:
            return f"{epochs}, about {units.format_duration(self.seconds)}"
        return f"{self.config.train.time} in all, about {epochs}"


def make_plan(
    config: Config,
    tokens: int,
    vocabulary_size: int,
    runtime: Runtime,
    elapsed: float = 0.0,
    *,
    is_further: bool = False,
    inherited: int = 0,
    inherited_tokens: int = 0,
) -> Plan:
    """`elapsed` is how much of a time limit has gone. Without a limit, no timing has a say.

    A model that is trained further has `inherited` so many n-grams, from a corpus of
    `inherited_tokens`.
    """
    speed, memory = Speed(runtime), runtime.memory()
    left = parse_duration(config.train.time) - elapsed if config.train.time else math.inf
    merging, per_ngram = SECONDS_TO_MERGE * inherited, SECONDS_PER_NGRAM
    per_ngram += SECONDS_TO_MERGE / 2 if inherited else 0  # about half are distinct

    most = config.train.epochs
    if most is None:
        rule = RULES["epochs-without-counts" if config.model.ngrams == 0 else "epochs"]
        most = _USEFUL_EPOCHS if config.train.time else round(rule(tokens=tokens))
        most = max(most // 8, 1) if is_further else most

    def fitted(epochs: float) -> Config:
        affordable = _COUNTING_SHARE * (left - merging) / per_ngram
        counted = _with_counts(config, tokens, min(epochs, 1) * tokens, affordable)
        is_hurried = epochs < most and can_train_in_core(config, runtime)
        sized = _with_sizes(counted, tokens, vocabulary_size, epochs, runtime, memory, is_hurried)
        return _with_rates(sized, tokens, vocabulary_size, epochs, is_further)

    def head_for(plan: Config, epochs: float) -> HeadPlan:
        """A model that is trained further is as hard to normalise as its long training made it."""
        affordable = _HEAD_TOKENS_PER_SECOND * max(left, 0)
        return plan_head(plan.model.dim or 0, epochs * tokens + min(inherited_tokens, affordable))

    def seconds(epochs: float) -> float:
        plan = fitted(epochs)
        counting = merging + per_ngram * counted_ngrams(plan, tokens)
        head = speed.head(plan, vocabulary_size, head_for(plan, epochs))
        return counting + speed.training(plan, vocabulary_size, epochs * tokens) + head

    epochs = most
    while (needed := seconds(epochs)) > left and epochs * tokens > 1000:
        epochs *= 0.5 if needed > 20 * left else 0.95
    plan = with_settings(fitted(epochs), {"train.epochs": most})
    memory_settings = refuse_if_too_large(plan, vocabulary_size, runtime)
    trained = epochs * tokens
    validations = max(
        clamp(trained / _VALIDATION_TOKENS, 4, 20), min(trained / _LONG_VALIDATION_TOKENS, 200)
    )
    head = head_for(plan, epochs)
    head_seconds = speed.head(plan, vocabulary_size, head)
    pauses = head_seconds, speed.validation(plan, vocabulary_size)
    return Plan(plan, epochs, needed, round(validations), memory_settings, head, *pauses)


def _with_counts(config: Config, tokens: int, read: float, affordable: float) -> Config:
    """Counts of as many n-grams as are `affordable`, for a network that will `read` so many tokens.

    Short n-grams of much text are worth more than long ones of little.
    """
    wanted = min(tokens, config.train.counted_tokens or MAX_COUNTED_TOKENS)
    lengths = int(clamp(affordable / wanted, 2, _ORDER - 1))
    # Counts of a small part of a corpus have little to tell a network that reads far more of it.
    config = fill_open_settings(config, {"model.ngrams": 0 if read > 10 * wanted else lengths + 1})
    config = fill_open_settings(config, {"model.memory": config.model.ngrams != 0})
    if not (order := config.model.ngrams):
        return config
    counted = max(affordable / (order - 1), _FEWEST_COUNTED)
    counted = int(counted) if counted < wanted else MAX_COUNTED_TOKENS
    return fill_open_settings(config, {"train.counted_tokens": counted})


def _with_sizes(
    config: Config,
    tokens: int,
    vocabulary_size: int,
    epochs: float,
    runtime: Runtime,
    memory: int,
    is_hurried: bool,
) -> Config:
    trained, passes, ranks = epochs * tokens, max(epochs, 1), runtime.ranks.count
    width, batch = RULES["width"](trained=trained, passes=passes), RULES["batch"](trained=trained)
    widths: tuple[int, ...] = _WIDTHS
    if is_hurried:
        width = min(width, RULES["timed-width"](trained=trained, passes=passes))
        widths = _NARROW_WIDTHS + widths
    if runtime.is_cpu:
        shared_out = min(_TOKENS_PER_THREAD * runtime.threads, trained / _SHORT_RUN)
        batch = clamp(max(batch, shared_out), 256, 8192)
    else:  # a narrow step is all launches, and a batch is as large as still leaves enough steps
        width, widths = 2.5 * width, _ACCELERATOR_WIDTHS
        batch = clamp(min(4 * batch * ranks**0.5, trained / _SHORT_RUN), 256, 16384 * ranks)
    if config.model.narrow:
        widths = (32,) if tokens > _LONG_CORPUS and vocabulary_size > _MANY_WORDS else (16,)
    fitting = [dim for dim in widths if 16 * dim * vocabulary_size < memory] or _WIDTHS[:1]
    dim = config.model.dim or min(fitting, key=lambda dim: abs(math.log(dim / width)))

    window, fewest = config.train.window or _WINDOW, 2 if config.noise.name == "batch" else 1
    each = max(fewest, round(2 ** round(math.log2(batch)) / window / ranks))
    sequences = config.train.sequences or each * ranks
    if sequences % ranks or sequences < fewest * ranks:
        raise ConfigError(
            f"train.sequences is {sequences}, and {ranks} ranks need equal shares of at least "
            f"{fewest}. Set it to a multiple of {ranks}, or to null."
        )

    network = ARCHITECTURES[config.model.arch]
    sizes = {
        "model.dim": dim,
        "model.layers": network.default_layers,
        "model.span": network.default_span,
    }
    sizes |= {"train.window": window, "train.sequences": sequences}
    config = fill_open_settings(config, sizes | {"noise.shared": config.noise.name != "bigram"})
    if config.noise.name == "batch" or config.objective.name == "softmax":
        return config
    # In one pass, time is better spent on more text. After that, on more noise.
    many = 512 if passes == 1 else 1024 if is_hurried else 2048
    many = 2048 if dim > 256 or not runtime.is_cpu else many
    return fill_open_settings(
        config, {"noise.samples": many if config.noise.shared else DEFAULT_UNSHARED_SAMPLES}
    )


def _with_rates(
    config: Config, tokens: int, vocabulary_size: int, epochs: float, is_further: bool
) -> Config:
    """And the regularisers."""
    dim, passes, further = config.model.dim, max(epochs, 1), FURTHER if is_further else 1
    assert dim
    steps = max(epochs * tokens / batch_tokens(config), 1)
    length = max(steps / _SHORT_RUN, 1)
    # A corpus is learnt by heart if it is seen often, by a model with many weights for each token.
    crowding = math.log1p(dim * (vocabulary_size + 10 * dim) / tokens)
    overfitting = further * max(crowding * math.log(passes) - 0.5, 0)
    factor = ARCHITECTURES[config.model.arch].learning_rate_factor * (
        further / 2 if is_further else 1
    )
    is_split = config.model.arch == "lstm" and config.model.dropout is None
    dropouts = {"model.dropout": "lstm-dropout", "model.input_dropout": "lstm-input-dropout"}
    rules = dropouts if is_split else {"model.dropout": "dropout"}
    rates = {key: RULES[name](overfitting=overfitting) for key, name in rules.items()} | {
        "train.activation_penalty": RULES["activation-penalty"](overfitting=overfitting),
        "train.learning_rate": factor * RULES["rate"](length=length, dim=dim),
        "train.row_learning_rate": further * RULES["row-rate"](length=length, passes=passes),
    }
    config = fill_open_settings(config, round_to_three_figures(rates))
    horizon = math.inf if is_further else RULES["horizon"](steps=steps, passes=passes)
    decays = {
        f"train.{part}weight_decay": min(
            1 / (get_setting(config, f"train.{part}learning_rate") * horizon), 10
        )
        for part in ("", "row_")
    }
    return fill_open_settings(config, round_to_three_figures(decays))

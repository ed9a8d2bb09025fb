"""Every setting, with its type and its range. `None` leaves the choice to the plan."""

import codecs
import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, suggest


def _within(low: float, high: float) -> Callable[[float], float]:
    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"it must be between {low:,} and {high:,}.")
        return value

    return check


def _duration(value: str) -> str:
    if not 0 < seconds_in(value) < math.inf:
        raise ValueError("it must be a duration such as 90s, 15m, 2h or 1h30m.")
    return value


def seconds_in(duration: str) -> float:
    """The seconds in "90", "90s" or "1h30m"; NaN for anything else."""
    part = r"(\d+(?:\.\d+)?|\.\d+) ?(d|h|min|m|s) ?"
    if not re.search("[a-z]", duration):
        duration += "s"
    if not re.fullmatch(f"(?:{part}){{1,4}}", duration):
        return math.nan
    units = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
    return sum(float(number) * units[unit] for number, unit in re.findall(part, duration))


def size_limit(max_size: str | int | None) -> int | None:
    if max_size is not None and not units.bytes_in(str(max_size)):
        raise ConfigError(f"--max-size cannot be {max_size!r}: it must be a size such as 100MB.")
    return None if max_size is None else units.bytes_in(str(max_size))


def _encoding(value: str) -> str:
    try:
        "a".encode(value)
        codecs.getincrementaldecoder(value)("surrogateescape").decode(b"")
    except (LookupError, ValueError):
        raise ValueError("it must be a text encoding such as latin-1, cp1252 or gb18030.") from None
    return codecs.lookup(value).name


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", value):
        raise ValueError("it must be auto, cpu, cuda or cuda:N.")
    return value


def _unknown_word(value: str) -> str:
    if value.split() != [value] or value in ("<s>", "</s>") or not value.isprintable():
        raise ValueError("it must be one word, other than <s> and </s>.")
    return value


def _subwords(value: str) -> str:
    if not ngram_lengths(value):
        raise ValueError("it must be the shortest and the longest length, from 1 to 20, as in 3-6.")
    return value


def _characters(value: str) -> str:
    return value if value == "0" else _subwords(value)


def _ngram_order(value: int) -> int:
    if not (value == 0 or 2 <= value <= 8):
        raise ValueError("it must be from 2 to 8, or 0 for no counts.")
    return value


def ngram_lengths(value: str | None) -> range:
    """Of "3-6" or "4"; empty for anything else."""
    match = re.fullmatch(r"([1-9]|1[0-9]|20)(?:-([1-9]|1[0-9]|20))?", value or "")
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


Context = Literal["line", "stream"]
LogZ = Literal["exact", "shortlist", "learnt", "mean"]
Duration = Annotated[str, _duration]
Rate = Annotated[float, _within(1e-9, 1e9)]
Decay = Annotated[float, _within(0, 10)]
Share = Annotated[float, _within(0, 0.95)]


@dataclass(frozen=True)
class InputConfig:
    """How files become text. It describes the files, so a model does not pass it on."""

    encoding: Annotated[str, _encoding] = "utf-8"
    errors: Literal["strict", "replace", "skip"] = "strict"
    field: str | None = None
    plain: bool = False


@dataclass(frozen=True)
class TextConfig:
    """How text becomes tokens."""

    tokenizer: str = "auto"
    lowercase: bool = False
    normalise: bool = True
    unk: Annotated[str, _unknown_word] = "<unk>"
    reverse: bool = False
    phrases: bool = False


@dataclass(frozen=True)
class VocabularyConfig:
    min_count: Annotated[int, _within(1, 10**12)] = 2
    max_size: Annotated[int, _within(3, 2**31 - 1)] | None = None
    file: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    arch: Literal["lstm", "gru", "transformer", "log-bilinear"] = "lstm"
    context: Context = "line"
    dim: Annotated[int, _within(1, 65536)] | None = None
    narrow: bool = False
    layers: Annotated[int, _within(1, 64)] | None = None
    span: Annotated[int, _within(1, 8192)] | None = None
    tied: bool = True
    ngrams: Annotated[int, _ngram_order] | None = None
    dropout: Share | None = None
    input_dropout: Share | None = None
    memory: bool | None = None

    @property
    def dropouts(self) -> tuple[float, float]:
        """On the input vectors, and on each layer's output."""
        rate = self.dropout or 0.0
        return rate if self.input_dropout is None else self.input_dropout, rate


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["binary", "ranking", "sampled-softmax", "softmax"] = "ranking"
    noise_ratio: Annotated[float, _within(1e-6, 10**9)] | None = None
    gamma: Annotated[float, _within(-50, 50)] | None = None
    log_z_penalty: Decay = 0.0

    @property
    def sets_z(self) -> bool:
        """Whether the loss drives Z towards 1."""
        return self.name == "binary" or self.log_z_penalty > 0

    @property
    def learns_gamma(self) -> bool:
        """Where gamma cancels out of the loss, an optimizer would move it on rounding errors."""
        return self.sets_z and self.gamma is None


@dataclass(frozen=True)
class NoiseConfig:
    name: Literal["unigram", "uniform", "log-uniform", "bigram", "batch"] = "unigram"
    samples: Annotated[int, _within(1, 2**20)] | None = None
    power: Annotated[float, _within(0, 2)] = 1.0
    shared: bool | None = None


@dataclass(frozen=True)
class TrainConfig:
    epochs: Annotated[float, _within(1e-6, 10**6)] | None = None
    time: Duration | None = None
    seed: Annotated[int, _within(0, 2**63 - 1)] = 0
    sequences: Annotated[int, _within(1, 65536)] | None = None
    window: Annotated[int, _within(1, 65536)] | None = None
    learning_rate: Rate | None = None
    row_learning_rate: Rate | None = None
    weight_decay: Decay | None = None
    row_weight_decay: Decay | None = None
    activation_penalty: Decay | None = None
    counted_tokens: Annotated[int, _within(1, 4_000_000_000)] | None = None
    repeats: Literal["thin", "keep"] = "thin"
    secrets: Literal["replace", "keep"] = "replace"


@dataclass(frozen=True)
class VectorsConfig:
    arch: Literal["skipgram", "cbow"] = "skipgram"
    objective: Literal["binary", "negative"] = "binary"
    window: Annotated[int, _within(1, 1000)] = 5
    subsample: Annotated[float, _within(0, 1)] | None = None
    subwords: Annotated[str, _subwords] | None = None
    weight_decay: Annotated[float, _within(0, 1000)] | None = None
    context_weight: Annotated[float, _within(0, 10)] | None = None
    draws: Annotated[int, _within(1, 4096)] | None = None
    step_tokens: Annotated[int, _within(1, 2**28)] | None = None


@dataclass(frozen=True)
class ClassifierConfig:
    label: str | None = None
    pairs: bool | None = None
    characters: Annotated[str, _characters] | None = None


@dataclass(frozen=True)
class EvalConfig:
    oov_penalty: bool = True


@dataclass(frozen=True)
class RuntimeConfig:
    device: Annotated[str, _device] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: Annotated[int, _within(1, 1024)] | None = None
    checkpoint_every: Duration = "5m"
    tensorboard: bool = False
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Config:
    input: InputConfig = InputConfig()
    text: TextConfig = TextConfig()
    vocabulary: VocabularyConfig = VocabularyConfig()
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    noise: NoiseConfig = NoiseConfig()
    train: TrainConfig = TrainConfig()
    vectors: VectorsConfig = VectorsConfig()
    classifier: ClassifierConfig = ClassifierConfig()
    eval: EvalConfig = EvalConfig()
    runtime: RuntimeConfig = RuntimeConfig()


@dataclass(frozen=True)
class Sampling:
    """How `generate` draws text."""

    count: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    max_tokens: int = 200
    seed: int | None = None
    no_unk: bool = False

    def __post_init__(self) -> None:
        for option, is_valid, rule in (
            ("count", self.count >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            ("top-p", 0 < self.top_p <= 1, "above 0, and at most 1"),
            ("max-tokens", self.max_tokens >= 1, "1 or more"),
            ("seed", (self.seed or 0) >= 0, "0 or more"),
        ):
            if not is_valid:
                raise ConfigError(f"--{option} must be {rule}.")


KEYS: dict[str, Any] = {
    f"{section}.{name}": hint
    for section, schema in get_type_hints(Config).items()
    for name, hint in get_type_hints(schema, include_extras=True).items()
}
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "on", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "f", "no", "n", "off", "0"], False)


def updated(config: Config, values: Mapping[str, object], origin: str = "") -> Config:
    """`config` with those keys changed. Values may be text, as a file or an option gives them."""
    for key, value in checked(values, origin).items():
        section, name = key.split(".")
        changed = replace(getattr(config, section), **{name: value})
        config = replace(config, **{section: changed})
    return config


def settled(config: Config, values: Mapping[str, object]) -> Config:
    """`config` with those values for the keys that it leaves open."""
    return updated(config, {key: x for key, x in values.items() if value_of(config, key) is None})


def checked(values: Mapping[str, object], origin: str = "") -> dict[str, object]:
    """Each value as its key's type."""
    result, where = {}, f"{origin}: " if origin else ""
    for key, value in values.items():
        if key not in KEYS:
            raise ConfigError(f"{where}there is no setting '{key}'. {_suggest_key(key)}")
        try:
            result[key] = _checked(key, value)
        except ValueError as error:
            shown = "empty" if value in (None, "") else f"{value!r:.80}"
            raise ConfigError(f"{where}{key} cannot be {shown}: {error}") from None
    return result


def keys_under(*prefixes: str) -> tuple[str, ...]:
    return tuple(key for key in KEYS if key.startswith(prefixes))


def values_of(config: Config, keys: Iterable[str]) -> dict[str, Any]:
    return {key: value_of(config, key) for key in keys}


def value_of(config: Config, key: str) -> Any:
    return attrgetter(key)(config)


def _checked(key: str, value: object) -> object:
    is_optional = NoneType in get_args(hint := KEYS[key])
    if value == "" or (value is None and not is_optional):
        raise ValueError("give it a value, or leave it out.")
    return (
        None if value is None else _parsed(str(value), get_args(hint)[0] if is_optional else hint)
    )


def _parsed(text: str, hint: Any) -> object:
    if get_origin(hint) is Annotated:
        kind, check = get_args(hint)
        return check(_parsed(text, kind))
    if get_origin(hint) is Literal and text not in get_args(hint):
        raise ValueError(f"no such choice. {suggest(text, get_args(hint))}")
    if hint is bool and text.lower() not in _TRUTHS:
        raise ValueError("it must be true or false.")
    if hint not in (int, float):
        return _TRUTHS[text.lower()] if hint is bool else text
    with suppress(ValueError, OverflowError):
        return hint(text)
    with suppress(ValueError):
        if float(text).is_integer():  # as 1e6 is
            return int(float(text))
    raise ValueError(f"it must be a {'whole ' * (hint is int)}number.")


def _suggest_key(key: str) -> str:
    """The keys of a bare section, or the nearest key, even if it is in another section."""
    if inside := [known for known in KEYS if known.startswith(f"{key}.")]:
        return f"It is a section, with the keys {', '.join(inside)}."

    def likeness(known: str) -> float:
        pairs = ((key, known), (key.rpartition(".")[2], known.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return f"Did you mean '{max(KEYS, key=likeness)}'?"

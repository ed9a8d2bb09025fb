"""Every setting, with its type and its range. `None` leaves the choice to the plan."""

import codecs
import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Literal


@dataclass(frozen=True)
class Within:
    """The range of a number, ends included."""

    low: float
    high: float

    def __call__(self, value: float) -> float:
        if not self.low <= value <= self.high:
            raise ValueError(f"it must be between {self.low:,} and {self.high:,}.")
        return value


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


def _ngram_order(value: int) -> int:
    if not (value == 0 or 2 <= value <= 8):
        raise ValueError("it must be from 2 to 8, or 0 for no counts.")
    return value


def ngram_lengths(value: str | None) -> range:
    """Of "3-6" or "4"; empty for anything else."""
    match = re.fullmatch(r"([1-9]|1[0-9]|20)(?:-([1-9]|1[0-9]|20))?", value or "")
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


Context = Literal["line", "stream"]
LogZ = Literal["exact", "shortlist", "mean"]
Rate = Annotated[float, Within(1e-9, 1e9)]
Decay = Annotated[float, Within(0, 10)]
Share = Annotated[float, Within(0, 0.95)]


@dataclass(frozen=True)
class InputConfig:
    """How files become text. It describes the files, so a model does not pass it on."""

    encoding: Annotated[str, _encoding] = "utf-8"
    errors: Literal["strict", "replace", "skip"] = "strict"
    field: str | None = None


@dataclass(frozen=True)
class TextConfig:
    """How text becomes tokens."""

    tokenizer: str = "whitespace"
    lowercase: bool = False
    unk: Annotated[str, _unknown_word] = "<unk>"


@dataclass(frozen=True)
class VocabularyConfig:
    min_count: Annotated[int, Within(1, 10**12)] = 2
    max_size: Annotated[int, Within(3, 2**31 - 1)] | None = None
    file: str | None = None


@dataclass(frozen=True)
class ModelConfig:
    arch: Literal["lstm", "gru", "transformer", "log-bilinear"] = "lstm"
    context: Context = "line"
    dim: Annotated[int, Within(1, 65536)] | None = None
    layers: Annotated[int, Within(1, 64)] | None = None
    span: Annotated[int, Within(1, 8192)] | None = None
    tied: bool = True
    ngrams: Annotated[int, _ngram_order] | None = None
    dropout: Share | None = None


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["binary", "ranking", "sampled-softmax", "softmax"] = "ranking"
    noise_ratio: Annotated[float, Within(1e-6, 10**9)] | None = None
    gamma: Annotated[float, Within(-50, 50)] | None = None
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
    samples: Annotated[int, Within(1, 2**20)] | None = None
    power: Annotated[float, Within(0, 2)] = 1.0
    shared: bool | None = None


@dataclass(frozen=True)
class TrainConfig:
    epochs: Annotated[float, Within(1e-6, 10**6)] | None = None
    time: Annotated[str, _duration] | None = None
    seed: Annotated[int, Within(0, 2**63 - 1)] = 0
    sequences: Annotated[int, Within(1, 65536)] | None = None
    window: Annotated[int, Within(1, 65536)] | None = None
    learning_rate: Rate | None = None
    row_learning_rate: Rate | None = None
    weight_decay: Decay | None = None
    row_weight_decay: Decay | None = None
    activation_penalty: Decay | None = None
    counted_tokens: Annotated[int, Within(1, 250_000_000)] | None = None


@dataclass(frozen=True)
class VectorsConfig:
    arch: Literal["skipgram", "cbow"] = "skipgram"
    objective: Literal["binary", "negative"] = "binary"
    window: Annotated[int, Within(1, 1000)] = 5
    subsample: Annotated[float, Within(0, 1)] | None = None
    subwords: Annotated[str, _subwords] | None = None
    weight_decay: Annotated[float, Within(0, 1000)] | None = None
    context_weight: Annotated[float, Within(0, 10)] | None = None
    draws: Annotated[int, Within(1, 4096)] | None = None
    step_tokens: Annotated[int, Within(1, 2**28)] | None = None


@dataclass(frozen=True)
class EvalConfig:
    oov_penalty: bool = True


@dataclass(frozen=True)
class RuntimeConfig:
    device: Annotated[str, _device] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: Annotated[int, Within(1, 1024)] | None = None
    checkpoint_every: Annotated[str, _duration] = "5m"
    tensorboard: bool = False


@dataclass(frozen=True)
class Config:
    input: InputConfig = field(default_factory=InputConfig)
    text: TextConfig = field(default_factory=TextConfig)
    vocabulary: VocabularyConfig = field(default_factory=VocabularyConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    noise: NoiseConfig = field(default_factory=NoiseConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    vectors: VectorsConfig = field(default_factory=VectorsConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    runtime: RuntimeConfig = field(default_factory=RuntimeConfig)

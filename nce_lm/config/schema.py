"""Every setting, with its type, its range and its default. docs/reference.md describes them.

`Config` has a frozen dataclass for each section, so the key "model.dim" is `config.model.dim`.
Parsing, checking and the lists of choices are all derived from the annotations here.

A setting that is None is *open*. Before training, each kind of model makes a *plan*: a `Config` in
which the open settings are filled in to suit the corpus, the device and the budget. A setting that
the plan leaves as None is switched off.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from nce_lm.config.values import (
    between,
    check_device,
    check_duration,
    check_encoding,
    check_label_prefix,
    check_ngram_lengths,
    check_ngram_lengths_or_zero,
    check_ngram_order,
    check_unknown_word,
)

# A token's *history* is the tokens before it that the model may use. Under "line" it goes back to
# the start of the line, and under "stream" to the start of the document.
Context = Literal["line", "stream"]
# The ways to find ln Z, the softmax's log normaliser. `lm/backends/log_z.py` explains them.
LogZ = Literal["exact", "shortlist", "learnt", "mean"]

LABEL_PREFIX = "__label__"  # It marks a word as a label, in fastText's format.

Duration = Annotated[str, check_duration]
LearningRate = Annotated[float, between(1e-9, 1e9)]
Penalty = Annotated[float, between(0, 10)]
DropoutRate = Annotated[float, between(0, 0.95)]


@dataclass(frozen=True)
class InputConfig:
    """How files become text. This describes the files, so a model does not apply it to others."""

    encoding: Annotated[str, check_encoding] = "utf-8"
    errors: Literal["strict", "replace", "skip"] = "strict"  # what to do with an unreadable line
    field: str | None = None  # the field of a record that holds its text
    plain: bool = False  # read a file as plain text, even if it looks like records


@dataclass(frozen=True)
class TextConfig:
    """How text becomes tokens."""

    tokenizer: str = "auto"  # a built-in tokenizer's name, a file, or hf:NAME
    lowercase: bool = False
    normalise: bool = True  # remove invisible differences in spelling: see `io/normalising.py`
    unk: Annotated[str, check_unknown_word] = "<unk>"  # how the text spells the unknown word
    reverse: bool = False  # read each line from its end
    phrases: bool = False  # join collocations, such as new_york


@dataclass(frozen=True)
class VocabularyConfig:
    """Which tokens the model knows."""

    min_count: Annotated[int, between(1, 10**12)] = 2
    max_size: Annotated[int, between(3, 2**31 - 1)] | None = None
    file: str | None = None  # a fixed list of words


@dataclass(frozen=True)
class ModelConfig:
    """The language model's network and n-gram counts. The other kinds use a few of these too."""

    arch: Literal["lstm", "gru", "transformer", "log-bilinear"] = "lstm"
    context: Context = "line"
    dim: Annotated[int, between(1, 65536)] | None = None
    narrow: bool = False  # if `dim` is open, choose a very small one, which scores fast
    layers: Annotated[int, between(1, 64)] | None = None
    # How many tokens a layer can look back at, in a transformer or a log-bilinear network.
    span: Annotated[int, between(1, 8192)] | None = None
    tied: bool = True  # use one table of vectors for the input and the output
    ngrams: Annotated[int, check_ngram_order] | None = None  # the counts' order, or 0 for none
    gate_dim: Annotated[int, between(1, 1024)] | None = None  # the hidden units of the gate
    cache: bool | None = None  # the gate also mixes in the history's own words
    dropout: DropoutRate | None = None  # on each layer's output
    input_dropout: DropoutRate | None = None  # on the input vectors
    memory: bool | None = None  # score with any history cache, and streams with the document cache

    @property
    def has_cache(self) -> bool:
        """Whether the model has a history cache. That is a part of the gate, so it needs counts."""
        return bool(self.cache and self.ngrams)

    @property
    def fills_cache(self) -> bool:
        """Whether scoring puts words into the history cache. If not, that stays empty.

        A model can get a cache from `--init-from`, and yet be trained with `--no-memory`.
        """
        return self.has_cache and self.memory is not False

    @property
    def dropouts(self) -> tuple[float, float]:
        """The dropout rate on the input vectors, and then that on each layer's output."""
        layer_rate = self.dropout or 0.0
        input_rate = layer_rate if self.input_dropout is None else self.input_dropout
        return input_rate, layer_rate


@dataclass(frozen=True)
class ObjectiveConfig:
    """The loss. docs/mathematics.md gives the formulas."""

    name: Literal["binary", "ranking", "sampled-softmax", "negative", "softmax"] = "ranking"
    # The prior odds of noise against data in binary NCE. None means `noise.samples`.
    noise_ratio: Annotated[float, between(1e-6, 10**9)] | None = None
    # A fixed value for the offset that all scores share. None lets the model learn it.
    gamma: Annotated[float, between(-50, 50)] | None = None
    log_z_penalty: Penalty = 0.0  # the weight of (ln Z)² in the loss

    @property
    def is_self_normalising(self) -> bool:
        """Whether the loss drives the normaliser Z towards 1."""
        return self.name == "binary" or self.log_z_penalty > 0

    @property
    def depends_on_gamma(self) -> bool:
        """Whether the loss changes if a constant is added to every score."""
        return self.is_self_normalising or self.name == "negative"

    @property
    def learns_gamma(self) -> bool:
        """Whether `gamma` is trained.

        It is not if it cancels out of the loss, since the optimizer would then move it on rounding
        errors alone.
        """
        return self.depends_on_gamma and self.gamma is None


@dataclass(frozen=True)
class NoiseConfig:
    """The noise words that each target is contrasted with."""

    name: Literal["unigram", "uniform", "log-uniform", "bigram", "batch"] = "unigram"
    samples: Annotated[int, between(1, 2**20)] | None = None  # k, the number of noise words
    power: Annotated[float, between(0, 2)] = 1.0  # the unigram counts are raised to this
    shared: bool | None = None  # draw once for a whole batch, and not for each token


@dataclass(frozen=True)
class TrainConfig:
    """The budget, the batches, the optimizer, and what is done to the corpus beforehand.

    A `row_` setting applies to the tables that have a row for each word. The setting of the same
    name without `row_` applies to the rest of the network.
    """

    epochs: Annotated[float, between(1e-6, 10**6)] | None = None
    time: Duration | None = None
    seed: Annotated[int, between(0, 2**63 - 1)] = 0
    sequences: Annotated[int, between(1, 65536)] | None = None  # in a batch, over all ranks
    window: Annotated[int, between(1, 65536)] | None = None  # each sequence's tokens in a batch
    learning_rate: LearningRate | None = None
    row_learning_rate: LearningRate | None = None
    weight_decay: Penalty | None = None
    row_weight_decay: Penalty | None = None
    activation_penalty: Penalty | None = None  # the weight of the hidden vectors' mean square
    # At most about this much of the corpus is used at all. A short `time` sets it.
    prepared_bytes: Annotated[int, between(1000, 2**62)] | None = None
    # At most this many of the corpus's tokens go into the n-gram counts.
    counted_tokens: Annotated[int, between(1, 4_000_000_000)] | None = None
    repeats: Literal["thin", "keep"] = "thin"  # whether to drop copies of lines: `text/repeats`
    # Whether to overwrite what look like keys and passwords in the corpus. See `text/secrets`.
    secrets: Literal["replace", "keep"] = "replace"


@dataclass(frozen=True)
class VectorsConfig:
    """The settings that only word vectors have."""

    arch: Literal["skipgram", "cbow"] = "skipgram"
    objective: Literal["binary", "negative"] = "binary"  # NCE, or word2vec's negative sampling
    window: Annotated[int, between(1, 1000)] = 5  # words on each side
    subsample: Annotated[float, between(0, 1)] | None = None  # thin out words above this frequency
    subwords: Annotated[str, check_ngram_lengths] | None = None  # lengths of character n-grams
    weight_decay: Annotated[float, between(0, 1000)] | None = None
    # A word's final vector is its input row, plus this much of its context row.
    context_weight: Annotated[float, between(0, 10)] | None = None
    # Consecutive words of the text learn in small groups. Each group shares this many noise words.
    draws: Annotated[int, between(1, 4096)] | None = None
    # The learning rate is changed after every so many tokens.
    step_tokens: Annotated[int, between(1, 2**28)] | None = None


@dataclass(frozen=True)
class EmbeddingsConfig:
    """What text embeddings learn from. With neither, `vectors train` learns word vectors."""

    teacher: str | None = None  # a sentence-transformers model: hf:NAME, or a folder
    paired_with: str | None = None  # the field of a record that holds its text's partner


@dataclass(frozen=True)
class ClassifierConfig:
    """The settings that only a classifier has."""

    label: str | None = None  # the field of a record that holds its labels
    score: str | None = None  # or the field that holds a number to learn
    label_prefix: Annotated[str, check_label_prefix] = LABEL_PREFIX  # what marks a label in a line
    pairs: bool | None = None  # use pairs of adjacent words as features
    # The lengths of the character n-grams to use as features, or "0" for none.
    characters: Annotated[str, check_ngram_lengths_or_zero] | None = None


@dataclass(frozen=True)
class EvalConfig:
    """How text is scored."""

    oov_penalty: bool = True  # an unknown word also pays for its spelling


@dataclass(frozen=True)
class RuntimeConfig:
    """Where the work runs. These settings may change when a run is resumed."""

    device: Annotated[str, check_device] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: Annotated[int, between(1, 1024)] | None = None  # for each rank
    checkpoint_every: Duration = "5m"
    tensorboard: bool = False
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Config:
    """All the settings. Each kind of model uses only some of them, which `kinds.py` lists."""

    input: InputConfig = InputConfig()
    text: TextConfig = TextConfig()
    vocabulary: VocabularyConfig = VocabularyConfig()
    model: ModelConfig = ModelConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    noise: NoiseConfig = NoiseConfig()
    train: TrainConfig = TrainConfig()
    vectors: VectorsConfig = VectorsConfig()
    embeddings: EmbeddingsConfig = EmbeddingsConfig()
    classifier: ClassifierConfig = ClassifierConfig()
    eval: EvalConfig = EvalConfig()
    runtime: RuntimeConfig = RuntimeConfig()

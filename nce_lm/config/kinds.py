"""The kinds of model that a run folder can hold, and the settings that each of them has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import command, setting_name
from nce_lm.config.keys import get_setting, keys_starting_with
from nce_lm.config.schema import Config, NoiseConfig, RuntimeConfig, VocabularyConfig


@dataclass(frozen=True)
class Kind:
    """What the shared code needs to know of one kind of model."""

    name: str  # in run.json, such as "language-model"
    label: str  # in messages, such as "a language model"
    command: str  # the command that makes such a model
    has_validation: bool  # whether it is measured on held-out text
    defaults: Config
    keys: tuple[str, ...]  # all the settings that it has

    # The rest is for a run that starts from another model, its *parent*, by --init-from.
    # The weights' shapes and meaning depend on these settings, so they must stay the parent's.
    shape_keys: tuple[str, ...] = ()
    # These settings are the parent's unless the user gives others.
    inherited_keys: tuple[str, ...] = ()
    # Whether the new corpus's words join the vocabulary even without --add-words.
    always_adds_words: bool = False

    def refuse_unused_settings(self, given: Mapping[str, object]) -> None:
        """Raise ConfigError if the user has changed a setting that this kind would ignore."""
        for key, value in given.items():
            if key in self.keys or value is None:
                continue
            if value == get_setting(self.defaults, key):
                continue
            other_kind = next(kind for kind in KINDS.values() if key in kind.keys)
            raise ConfigError(
                f"{setting_name(key)} is a setting of {command(other_kind.command)}, and "
                f"{command(self.command)} has no use for it. Leave it out.",
                setting=key,
            )

    def settings_by_section(self, config: Config) -> dict[str, dict[str, Any]]:
        """Return this kind's settings by section and then by name, as config.yaml has them."""
        sections: dict[str, dict[str, Any]] = {}
        for key in self.keys:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = get_setting(config, key)
        return sections


# In the lists below, a prefix that ends in a dot stands for a whole section.
_TOKENIZER_KEYS = ("text.tokenizer", "text.lowercase", "text.normalise", "text.unk")

LANGUAGE_MODEL = Kind(
    name="language-model",
    label="a language model",
    command="train",
    has_validation=True,
    defaults=Config(),
    keys=keys_starting_with(
        "input.",
        *_TOKENIZER_KEYS,
        "text.reverse",
        "vocabulary.",
        "model.",
        "objective.",
        "noise.",
        "train.",
        "eval.",
        "runtime.",
    ),
    shape_keys=(
        "model.arch",
        "model.dim",
        "model.layers",
        "model.span",
        "model.tied",
        "model.ngrams",
        "model.gate_dim",
        "model.cache",
    ),
    inherited_keys=keys_starting_with("model.context", "objective."),
)
WORD_VECTORS = Kind(
    name="word-vectors",
    label="word vectors",
    command="vectors train",
    has_validation=False,
    defaults=Config(
        vocabulary=VocabularyConfig(min_count=5),  # as in word2vec
        noise=NoiseConfig(power=0.75),  # as in word2vec
        runtime=RuntimeConfig(precision="fp32"),
    ),
    keys=keys_starting_with(
        "input.",
        *_TOKENIZER_KEYS,
        "text.phrases",
        "vocabulary.",
        "model.dim",
        "noise.name",
        "noise.samples",
        "noise.power",
        "train.epochs",
        "train.time",
        "train.seed",
        "train.row_learning_rate",
        "train.prepared_bytes",
        "vectors.",
        "runtime.device",
        "runtime.threads",
        "runtime.checkpoint_every",
        "runtime.tensorboard",
    ),
    shape_keys=("model.dim", "vectors.arch", "vectors.objective", "vectors.subwords"),
    inherited_keys=(
        "vectors.window",
        "vectors.context_weight",
        "noise.samples",
        "vocabulary.min_count",
    ),
    always_adds_words=True,
)
TEXT_EMBEDDINGS = Kind(
    name="text-embeddings",
    label="text embeddings",
    command="vectors train --teacher",
    has_validation=True,
    defaults=Config(),
    keys=keys_starting_with(
        "input.",
        "model.dim",
        "train.epochs",
        "train.time",
        "train.seed",
        "train.row_learning_rate",
        "train.secrets",
        "embeddings.",
        "runtime.device",
        "runtime.precision",
        "runtime.threads",
        "runtime.checkpoint_every",
    ),
    shape_keys=("model.dim",),
)
MIXTURE = Kind(
    name="mixture",
    label="a mixture",
    command="interpolate",
    has_validation=True,
    defaults=Config(),
    keys=keys_starting_with(*_TOKENIZER_KEYS, "text.reverse", "eval."),
)
CLASSIFIER = Kind(
    name="classifier",
    label="a classifier",
    command="classifier train",
    has_validation=True,
    defaults=Config(),
    keys=keys_starting_with(
        "input.",
        "model.dim",
        "model.dropout",
        "objective.name",
        "noise.samples",
        "train.epochs",
        "train.time",
        "train.seed",
        "train.row_learning_rate",
        "train.secrets",
        "classifier.",
        "runtime.threads",
    ),
    shape_keys=("model.dim", "classifier.pairs", "classifier.characters"),
)
KINDS = {
    kind.name: kind for kind in (LANGUAGE_MODEL, WORD_VECTORS, TEXT_EMBEDDINGS, MIXTURE, CLASSIFIER)
}

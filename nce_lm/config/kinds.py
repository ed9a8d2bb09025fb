"""The kinds of run, and the settings that each has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nce_lm.config.schema import Config
from nce_lm.config.settings import keys_under, updated, value_of
from nce_lm.errors import ConfigError


@dataclass(frozen=True)
class Kind:
    name: str  # as run.json has it
    label: str
    command: str
    validates: bool  # on held-out text
    defaults: Config
    keys: tuple[str, ...]
    shape_keys: tuple[str, ...]  # those that the weights depend on, besides the text's
    inherited_keys: tuple[str, ...]  # defaults for a run that starts from another

    def refuse_foreign(self, choices: Mapping[str, object]) -> None:
        """A setting that would be ignored is a mistake."""
        for key, value in choices.items():
            if key not in self.keys and value not in (None, value_of(self.defaults, key)):
                other = next(kind for kind in KINDS.values() if key in kind.keys)
                raise ConfigError(
                    f"{key} is a setting of `{other.command}`, and `{self.command}` has no use "
                    "for it. Leave it out."
                )

    def sections(self, config: Config) -> dict[str, dict[str, Any]]:
        """The settings that apply, as they are stored."""
        sections: dict[str, dict[str, Any]] = {}
        for key in self.keys:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value_of(config, key)
        return sections


_TEXT = "input.", "text.", "vocabulary."

LANGUAGE_MODEL = Kind(
    name="language-model",
    label="a language model",
    command="nce-lm train",
    validates=True,
    defaults=Config(),
    keys=keys_under(*_TEXT, "model.", "objective.", "noise.", "train.", "eval.", "runtime."),
    shape_keys=tuple(f"model.{x}" for x in ("arch", "dim", "layers", "span", "tied", "ngrams")),
    inherited_keys=keys_under("model.context", "objective."),
)
WORD_VECTORS = Kind(
    name="word-vectors",
    label="word vectors",
    command="nce-lm vectors train",
    validates=False,
    defaults=updated(
        Config(),
        {
            "text.tokenizer": "words",
            "noise.power": 0.75,
            "vocabulary.min_count": 5,
            "runtime.precision": "fp32",
        },
    ),
    keys=keys_under(
        *(*_TEXT, "vectors.", "model.dim"),
        *("noise.name", "noise.samples", "noise.power"),
        *("train.epochs", "train.time", "train.seed", "train.row_learning_rate"),
        *("runtime.device", "runtime.threads", "runtime.checkpoint_every", "runtime.tensorboard"),
    ),
    shape_keys=("model.dim", "vectors.arch", "vectors.objective", "vectors.subwords"),
    inherited_keys=("vectors.window", "vectors.context_weight", "noise.samples"),
)
KINDS = {kind.name: kind for kind in (LANGUAGE_MODEL, WORD_VECTORS)}

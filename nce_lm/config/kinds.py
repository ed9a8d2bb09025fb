"""The kinds of run, and the settings that each has."""

from dataclasses import dataclass
from typing import Any

from nce_lm.config.schema import Config
from nce_lm.config.settings import KEYS, value_of


@dataclass(frozen=True)
class Kind:
    name: str  # as run.json has it
    label: str
    command: str
    defaults: Config
    keys: tuple[str, ...]
    shape_keys: tuple[str, ...]  # those that the weights depend on, besides the text's

    def sections(self, config: Config) -> dict[str, dict[str, Any]]:
        """The settings that apply, as they are stored."""
        sections: dict[str, dict[str, Any]] = {}
        for key in self.keys:
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value_of(config, key)
        return sections


LANGUAGE_MODEL = Kind(
    "language-model",
    "a language model",
    "nce-lm train",
    Config(),
    tuple(KEYS),
    ("model.arch", "model.dim", "model.layers", "model.span", "model.tied"),
)
KINDS = {kind.name: kind for kind in (LANGUAGE_MODEL,)}

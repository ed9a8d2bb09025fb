"""The options that stand for settings, such as `--dim` for `model.dim`, and `--set`.

typer passes their values on as text. The schema checks them, so a bad value gets the same message
from an option, from a file and from Python. To add such an option, give its key in
`nce_lm/base/names.py`, describe it here, and list it in the `command` decorator of each command.
"""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple, get_args

from typer import Option

from nce_lm.base.errors import ConfigError
from nce_lm.base.names import SETTING_KEYS
from nce_lm.cli.options import option_with_choices
from nce_lm.cli.repeated import KEYS_OF_INPUTS, repeated_option_error
from nce_lm.config.keys import KEYS, parse_values

# Groups of options that several commands take.
READING = "--encoding --errors --field --plain"
SCORING = "--no-oov-penalty --device --precision --threads"

_SHORT_FLAGS = {"--noise-samples": ["-k"]}


class SettingOption(NamedTuple):
    """An option that stands for a setting."""

    flag: str
    key: str
    help: str
    metavar: str | None = None  # How help shows the value. A switch has none.
    lists_choices: bool = False  # Whether help lists the values that the schema allows.
    refused_choices: tuple[str, ...] = ()  # Those of them that help omits for this command.

    @property
    def parameter(self) -> str:
        """The name under which typer passes the value."""
        return self.flag.removeprefix("--").replace("-", "_")

    def annotation(self) -> Any:
        """Return the type annotation from which typer makes the option."""
        if self.lists_choices:
            allowed = get_args(KEYS[self.key])
            choices = tuple(choice for choice in allowed if choice not in self.refused_choices)
            return Annotated[str | None, option_with_choices(self.flag, choices, self.help)]
        if self.metavar is None:
            return Annotated[bool | None, Option(self.flag, help=self.help)]
        flags = [self.flag, *_SHORT_FLAGS.get(self.flag, [])]
        return Annotated[str | None, Option(*flags, metavar=self.metavar, help=self.help)]

    def parse(self, value: object) -> dict[str, object]:
        """Return the setting that this option gives, as {key: checked value}."""
        if self.flag.startswith("--no-"):
            value = False
        return parse_values({self.key: value}, self.flag)


def _switch(flag: str, help: str) -> SettingOption:
    return SettingOption(flag, SETTING_KEYS[flag], help)


def _value(flag: str, metavar: str, help: str) -> SettingOption:
    return SettingOption(flag, SETTING_KEYS[flag], help, metavar)


def _choice(flag: str, help: str, key: str | None = None) -> SettingOption:
    return SettingOption(flag, key or SETTING_KEYS[flag], help, lists_choices=True)


def _by_flag(*settings: SettingOption) -> dict[str, SettingOption]:
    return {setting.flag: setting for setting in settings}


OPTIONS = _by_flag(
    _value("--encoding", "NAME", "The text's encoding, if not UTF-8."),
    _choice("--errors", "What to do with unreadable lines"),
    _value("--field", "NAME", "The text field of JSON Lines, Parquet, CSV or TSV."),
    _switch("--plain", "Read plain text, even if it looks like JSON or CSV."),
    _value("--tokenizer", "NAME", "auto, whitespace, unicode, words, char, bpe, FILE, hf:NAME"),
    _switch("--lowercase", "Ignore letter case."),
    _value("--unk", "TOKEN", "The token that marks unknown words. Default: <unk>."),
    _switch("--reverse", "Model each line from right to left."),
    _value("--min-count", "N", "Words seen fewer times are unknown. Default: 2."),
    _value("--max-vocab", "N", "The most words that the vocabulary may have."),
    _value("--vocab", "FILE", "Take the vocabulary from this list of words."),
    _choice("--arch", "The architecture"),
    _choice("--context", "Whether context ends with each line or runs on"),
    _value("--dim", "N", "The width of the network."),
    _value("--ngrams", "N", "The order of the n-gram counts; 0 for no counts."),
    _switch("--no-memory", "Do not favour words that the text has just used."),
    _choice("--objective", "The loss"),
    _choice("--noise", "The noise distribution"),
    _value("--noise-samples", "K", "The number of noise words to draw."),
    _value("--epochs", "N", "The number of passes over the text, such as 3 or 0.5."),
    _value("--time", "90s", "The wall-clock budget, such as 90s, 15m or 2h."),
    _value("--seed", "N", "The random seed. Default: 0."),
    _switch("--no-oov-penalty", "Score unknown words as <unk>, with no cost for spelling."),
    _value("--device", "NAME", "Where to compute: auto, cpu, cuda or cuda:N."),
    _choice("--precision", "The precision of matrix products"),
    _value("--threads", "N", "The number of threads. Default: one for each core."),
    _switch("--tensorboard", "Also log for TensorBoard."),
)
# Word vectors and classifiers have further options, and give some of the above another meaning.
VECTOR_OPTIONS = OPTIONS | _by_flag(
    _value("--min-count", "N", "Words seen fewer times are left out. Default: 5."),
    _choice("--arch", "The model", key="vectors.arch"),
    _value("--dim", "N", "The vectors' size. Default: 100, or 256 for text embeddings."),
    _choice("--objective", "The loss", key="vectors.objective"),
    _value(
        "--noise",
        "NAME",
        "The noise distribution, which cannot depend on context. Default: unigram.",
    ),
    _value("--noise-samples", "K", "The number of noise words for each pair. Default: 5."),
    _value("--teacher", "MODEL", "A sentence transformer to imitate: hf:NAME or a folder."),
    _value("--paired-with", "NAME", "The field of each pair's second text. It needs --field."),
    _switch("--phrases", "Join collocations, such as new_york."),
    _value("--window", "N", "The number of context words on each side. Default: 5."),
    _value("--subsample", "T", "Thin out words above this frequency; 0 for none."),
    _value("--subwords", "3-6", "Add character n-grams, so that unseen words get vectors."),
)
CLASSIFIER_OPTIONS = OPTIONS | _by_flag(
    _value("--label", "NAME", "The field that holds the labels. It needs --field."),
    _value("--score", "NAME", "The field that holds a rating. It needs --field."),
    _value("--dim", "N", "The size of each feature's vector."),
    OPTIONS["--objective"]._replace(refused_choices=("negative",)),
    _value("--noise-samples", "K", "The number of noise labels to draw."),
)


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """Return the settings that the values of `--set` give, each written as section.key=value."""
    settings: dict[str, object] = {}
    for assignment in assignments:
        key, equals_sign, text = map(str.strip, assignment.partition("="))
        if not equals_sign:
            raise ConfigError(f"--set {assignment}: write it as section.key=value.")
        value = parse_values({key: None if text in ("", "null") else text}, "--set")[key]
        if key in KEYS_OF_INPUTS and key in settings and settings[key] != value:
            raise repeated_option_error(f"--set {key}", settings[key], value)
        settings[key] = value
    return settings

"""The options that commands share, and how any option becomes a setting."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, BadParameter, Option

from nce_lm.config import schema
from nce_lm.config.schema import Config
from nce_lm.config.settings import KEYS, checked, updated
from nce_lm.errors import suggest

# Each parameter's setting. The schema checks the values, so that every way in gets one message.
_SETTINGS = {
    "encoding": "input.encoding",
    "errors": "input.errors",
    "field": "input.field",
    "tokenizer": "text.tokenizer",
    "lowercase": "text.lowercase",
    "unk": "text.unk",
    "min_count": "vocabulary.min_count",
    "max_vocab": "vocabulary.max_size",
    "vocab": "vocabulary.file",
    "arch": "model.arch",
    "context": "model.context",
    "dim": "model.dim",
    "ngrams": "model.ngrams",
    "objective": "objective.name",
    "noise": "noise.name",
    "noise_samples": "noise.samples",
    "epochs": "train.epochs",
    "time": "train.time",
    "seed": "train.seed",
    "vector_arch": "vectors.arch",
    "vector_objective": "vectors.objective",
    "window": "vectors.window",
    "subsample": "vectors.subsample",
    "subwords": "vectors.subwords",
    "device": "runtime.device",
    "precision": "runtime.precision",
    "threads": "runtime.threads",
    "tensorboard": "runtime.tensorboard",
}


def choices(parameters: Mapping[str, Any]) -> dict[str, object]:
    """The settings that the options give."""
    chosen: dict[str, object] = {}
    for name, key in _SETTINGS.items():
        if parameters.get(name) is not None:
            chosen |= checked({key: parameters[name]}, _flag(name))
    if parameters.get("no_oov_penalty"):
        chosen["eval.oov_penalty"] = False
    return chosen


def settings(parameters: Mapping[str, Any]) -> Config:
    return updated(Config(), choices(parameters))


def path(value: str) -> Path:
    """Path("") would mean the working folder."""
    if not value:
        raise BadParameter("it is empty. Is a shell variable unset?")
    return Path(value)


def choice(name: str, help: str) -> Any:
    """An option whose help lists the values that the schema allows."""
    return _listing(_flag(name), get_args(KEYS[_SETTINGS[name]]), help)


def one_of(flag: str, values: tuple[str, ...], help: str) -> Any:
    """The same for an option that is no setting, and so has to check its own value."""

    def parsed(value: str) -> str:
        if value not in values:
            raise BadParameter(f"there is no {value!r}. {suggest(value, values)}")
        return value

    return _listing(flag, values, help, parser=parsed)


def _listing(flag: str, values: tuple[str, ...], help: str, **more: Any) -> Any:
    help = f"{help}: {', '.join(values)}."
    return Option(flag, metavar="NAME", help=help, autocompletion=lambda: list(values), **more)


def _flag(name: str) -> str:
    return "--" + name.removeprefix("vector_").replace("_", "-")


Model = Annotated[
    Path | None,
    Option(
        "--model", "-m", metavar="DIR", parser=path, help="Default: the latest run under runs/."
    ),
]
Vectors = Annotated[
    Path | None,
    Option(
        "--model",
        "-m",
        metavar="DIR|FILE",
        parser=path,
        help="A run, or a word2vec or GloVe file. Default: the latest run.",
    ),
]
Against = Annotated[
    Path | None,
    Option(metavar="DIR", parser=path, help="Use the cross-entropy difference from this model."),
]
Texts = Annotated[list[str] | None, Argument(help="Files or folders. Default: standard input.")]
LogZ = Annotated[
    str | None,
    one_of("--log-z", get_args(schema.LogZ), "How to normalise; by default it suits the model"),
]
Context = Annotated[str | None, choice("context", "What a history spans")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text's encoding, if not UTF-8.")]
Errors = Annotated[str | None, choice("errors", "On unreadable lines")]
Field = Annotated[str | None, Option(metavar="NAME", help="Read JSON Lines: the text's field.")]
NoOovPenalty = Annotated[
    bool | None, Option("--no-oov-penalty", help="Score unseen words as plain <unk>.")
]
Device = Annotated[str | None, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]
Precision = Annotated[str | None, choice("precision", "Of matrix products")]
Threads = Annotated[int | None, Option(metavar="N", help="Default: every allowed core.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]

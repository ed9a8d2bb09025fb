"""The options that commands share, how an option becomes a setting, and their help."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from textwrap import wrap
from typing import Annotated, Any, get_args

from typer import Argument, BadParameter, Option
from typer.core import TyperCommand

from nce_lm.config import schema
from nce_lm.config.names import SETTINGS, flag_of
from nce_lm.config.schema import KEYS, Config, checked, updated
from nce_lm.errors import ConfigError, suggest

_ALL = "--help-all"
_MOST_ROWS = 12
# A command with more options than that gives only the names of these.
_FOLDED = """
    --overwrite --init-from --arch --dim --ngrams --objective --noise --noise-samples --subsample
    --context --lowercase --min-count --max-vocab --vocab --unk --seed --log-z --encoding --errors
    --no-oov-penalty --device --precision --threads --tensorboard --json --quiet
"""


class Command(TyperCommand):
    """Its help fits a screen."""

    def get_help_option_names(self, ctx: Any) -> list[str]:
        return [*super().get_help_option_names(ctx), _ALL]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_ALL] = _ALL in args
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows, folded = [], []
        folds = len(self.params) > _MOST_ROWS and not ctx.meta.get(_ALL)
        for parameter in self.params:
            name = parameter.opts[0]
            if folds and name in _FOLDED.split():
                folded.append(name)
            elif parameter.param_type_name == "argument":
                rows.append((name.upper(), getattr(parameter, "help", "")))
            elif row := parameter.get_help_record(ctx):
                rows.append(row)
        with formatter.section("Arguments and options"):
            formatter.write_dl(rows)
        if folded:
            with formatter.section(f"More, which {_ALL} explains"):
                # The formatter itself would break a name at its hyphens.
                for line in wrap(" ".join(folded), formatter.width - 2, break_on_hyphens=False):
                    formatter.write_text(line)


def choices(parameters: Mapping[str, Any]) -> dict[str, object]:
    """The settings that the options give. The schema checks them, as it does every way in."""
    chosen: dict[str, object] = {}
    for name, key in SETTINGS.items():
        if parameters.get(name) is not None:
            chosen |= checked({key: parameters[name]}, flag_of(name))
    if parameters.get("no_oov_penalty"):
        chosen["eval.oov_penalty"] = False
    return chosen


def assigned(assignments: Iterable[str]) -> dict[str, object]:
    """The settings that `--set` gives."""
    chosen: dict[str, object] = {}
    for assignment in assignments:
        key, equals, value = map(str.strip, assignment.partition("="))
        if not equals:
            raise ConfigError(f"--set {assignment}: write it as section.key=value.")
        chosen |= checked({key: None if value in ("", "null") else value}, "--set")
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
    return _listing(flag_of(name), get_args(KEYS[SETTINGS[name]]), help)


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

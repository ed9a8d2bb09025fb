"""How a function becomes a command: the options that stand for settings, and the help."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial, wraps
from pathlib import Path
from textwrap import wrap
from typing import Annotated, Any, NamedTuple, get_args

import typer
from typer import Argument, BadParameter, Option
from typer.core import TyperCommand, TyperGroup

from nce_lm.base.errors import ConfigError, suggest
from nce_lm.base.names import OPTIONS, Setting
from nce_lm.base.system import allowed_cores
from nce_lm.cli.terminal import reporting
from nce_lm.config import schema
from nce_lm.config.schema import KEYS, Config, checked, updated
from nce_lm.io.snapshots import remove_unused_snapshots
from nce_lm.text.cache import forget_stale_text

READING = "--encoding --errors --field --plain"
SCORING = "--no-oov-penalty --device --precision --threads"

# A setting may be given again to override it, as wrappers do. These are the exceptions: they name
# something to read, so whoever gives two expects both to be used.
KEYS_OF_INPUTS = {"input.field", "classifier.label", "vocabulary.file"}

_ALL = "--help-all"
_ARGUMENTS = "arguments"  # the key under which a context keeps its command line
_MOST_ROWS = 12
# A command with more options than that gives only the names of these.
_FOLDED = """
    --overwrite --init-from --add-words --arch --dim --ngrams --objective --noise --noise-samples
    --subsample --context --reverse --lowercase --min-count --max-vocab --vocab --unk --seed --log-z
    --encoding --errors --no-oov-penalty --device --precision --threads --tensorboard --json --quiet
    --no-memory --plain
"""


class Call(NamedTuple):
    """What every command gets besides its own arguments."""

    choices: dict[str, object]  # the settings that its options give
    started: float

    @property
    def config(self) -> Config:
        return updated(Config(), self.choices)

    @property
    def threads(self) -> int:
        return self.config.runtime.threads or allowed_cores()


def command(
    flags: str = "",
    table: Mapping[str, Setting] = OPTIONS,
    *,
    streams: bool = False,
    ranked: bool = False,
    folds: str = "",
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a function those options of the table, and --quiet, and runs it under `reporting`.
    Its first parameter takes the `Call`. Short help gives only the names of those that it `folds`.
    """
    settings = {flag.removeprefix("--").replace("-", "_"): flag for flag in flags.split()}

    overridable = {name for name, flag in settings.items() if table[flag].key not in KEYS_OF_INPUTS}

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def run(invocation: typer.Context, quiet: bool, **given: Any) -> None:
            with reporting(quiet, streams=streams, ranked=ranked):
                refuse_repeated_options(invocation, overridable)
                remove_unused_snapshots()
                forget_stale_text()
                choices: dict[str, object] = {}
                for name, flag in settings.items():
                    if (value := given.pop(name)) is not None:
                        value = False if flag.startswith("--no-") else value
                        choices |= checked({table[flag].key: value}, flag)
                function(Call(choices, invocation.obj or time.monotonic()), **given)

        hints = {name: _option(flag, table[flag]) for name, flag in settings.items()}
        hints |= {"quiet": Quiet, "invocation": typer.Context}
        own = [*inspect.signature(function).parameters.values()][1:]
        keyword = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY, default=None)
        more = [keyword(name, annotation=hint) for name, hint in hints.items()]
        run.__dict__["__signature__"] = inspect.Signature([*own, *more])
        run.__dict__["folded"] = f"{_FOLDED} {folds}".split()
        return run

    return decorate


class ShortHelp(TyperCommand):
    """Help that fits a screen."""

    def get_help_option_names(self, ctx: Any) -> list[str]:
        return [*super().get_help_option_names(ctx), _ALL]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta[_ALL] = _ALL in args
        ctx.meta[_ARGUMENTS] = list(args)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows, folded = [], []
        folds = len(self.params) > _MOST_ROWS and not ctx.meta.get(_ALL)
        for parameter in self.params:
            name = parameter.opts[0]
            if folds and name in vars(self.callback)["folded"]:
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


class ShortGroupHelp(TyperGroup):
    """The commands, and only the names of the options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        self.format_commands(ctx, formatter)
        with formatter.section("Options"):
            formatter.write_text(" ".join(max(x.opts, key=len) for x in self.get_params(ctx)))


def refuse_repeated_options(context: typer.Context, overridable: set[str]) -> None:
    """Raise ConfigError if an option that takes one value was given two different values.

    That is allowed for the `overridable` ones. The parser keeps only the last value. To see them
    all, the command line is parsed again with options that collect every value.
    """
    collecting = copy(context.command)
    collecting.params = [copy(parameter) for parameter in context.command.params]
    single_valued = []
    for parameter in collecting.params:
        if parameter.param_type_name == "option" and not parameter.multiple:
            parameter.multiple = True
            single_valued.append(parameter)
    values, _, _ = collecting.make_parser(context).parse_args(list(context.meta[_ARGUMENTS]))
    for option in single_valued:
        distinct = list(dict.fromkeys(values.get(option.name or "", ())))
        if len(distinct) < 2 or option.name in overridable:
            continue
        if option.secondary_opts:
            raise ConfigError(
                f"{option.opts[0]} contradicts {option.secondary_opts[0]}. Give only one."
            )
        raise repeated_option_error(option.opts[0], distinct[0], distinct[1])


def repeated_option_error(name: str, first: object, second: object) -> ConfigError:
    """Return the error for an option that was given both of those values."""
    message = f"{name} takes one value, but was given both {first} and {second}. Give only one."
    if name == "--model":
        message += " To use several models, run the command once for each."
    return ConfigError(message)


def path(value: str) -> Path:
    """Path("") would mean the working folder."""
    if not value:
        raise BadParameter("it is empty. Is a shell variable unset?")
    return Path(value)


def numbers(flag: str, values: Sequence[str] | None) -> list[float]:
    """From an option that is given for each, or once with commas between them."""
    try:
        return [float(x) for value in values or () for x in value.replace(",", " ").split() or [""]]
    except ValueError:
        given = " ".join(values or ())
        raise ConfigError(f"{flag} cannot be {given!r:.60}: give numbers, as in 0.7,0.3.") from None


def one_of(flag: str, values: tuple[str, ...], help: str) -> Any:
    """An option that is no setting, and so has to check its own value."""

    def parsed(value: str) -> str:
        if value not in values:
            raise BadParameter(f"there is no {value!r}. {suggest(value, values)}")
        return value

    return _listing(flag, values, help, parser=parsed)


def _listing(flag: str, values: tuple[str, ...], help: str, **more: Any) -> Any:
    help = f"{help}: {', '.join(values)}."
    return Option(flag, metavar="NAME", help=help, autocompletion=lambda: list(values), **more)


def _option(flag: str, setting: Setting) -> Any:
    """The schema checks its value, so that every way in gets one message."""
    if not setting.value:
        return Annotated[bool | None, Option(flag, help=setting.help)]
    if not setting.help.endswith("."):
        return Annotated[str | None, _listing(flag, get_args(KEYS[setting.key]), setting.help)]
    flags = [flag, "-k"] if flag == "--noise-samples" else [flag]
    return Annotated[str | None, Option(*flags, metavar=setting.value, help=setting.help)]


Model = Annotated[
    Path | None,
    Option(
        "--model",
        "-m",
        metavar="PATH",
        parser=path,
        help="A run or a file. Default: the latest run.",
    ),
]
Against = Annotated[
    Path | None,
    Option(metavar="PATH", parser=path, help="Use the cross-entropy difference from this model."),
]
Label = Annotated[
    str | None, Option(metavar="NAME", help="Use a classifier's probability of this.")
]
Texts = Annotated[list[str] | None, Argument(help="Files or folders. Default: standard input.")]
LogZ = Annotated[
    str | None,
    one_of("--log-z", get_args(schema.LogZ), "How to normalise; by default it suits the model"),
]
LeaveOut = Annotated[bool, Option("--leave-out", help="Judge the model's own corpus as new text.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file that is not its own.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]

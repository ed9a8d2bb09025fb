"""The options that several commands share, other than settings, and parsers for their values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, BadParameter, Option

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.config import schema


def path(value: str) -> Path:
    """Parse a path. An empty one is refused, since it would mean the working folder.

    typer shows this function's name in its usage lines.
    """
    if not value:
        raise BadParameter("it is empty. Is a shell variable unset?")
    return Path(value)


def parse_numbers(flag: str, values: Sequence[str] | None) -> list[float]:
    """Return the numbers of an option that is given once for each, or once with commas between."""
    values = values or []
    texts = []
    for value in values:
        texts += value.replace(",", " ").split() or [""]  # An empty value is to fail below.
    try:
        return [float(text) for text in texts]
    except ValueError:
        given = " ".join(values)
        raise ConfigError(f"{flag} cannot be {given!r:.60}: give numbers, as in 0.7,0.3.") from None


def one_of(flag: str, choices: tuple[str, ...], help: str) -> Any:
    """Return an option that takes one of the choices, and suggests one for any other value."""

    def parse(value: str) -> str:
        if value not in choices:
            raise BadParameter(f"there is no {value!r}. {suggest_name(value, choices)}")
        return value

    return option_with_choices(flag, choices, help, parser=parse)


def option_with_choices(flag: str, choices: tuple[str, ...], help: str, **keywords: Any) -> Any:
    """Return an option whose help lists the choices, and which a shell completes with them."""
    return Option(
        flag,
        metavar="NAME",
        help=f"{help}: {', '.join(choices)}.",
        autocompletion=lambda: list(choices),
        **keywords,
    )


Model = Annotated[
    Path | None,
    Option(
        "--model",
        "-m",
        metavar="PATH",
        parser=path,
        help="A run folder or a model file. Default: the latest run.",
    ),
]
Models = Annotated[
    list[Path] | None,
    Option(
        "--model",
        "-m",
        metavar="PATH",
        parser=path,
        help="A model; repeat it for several. Default: the latest run.",
    ),
]
Against = Annotated[
    Path | None,
    Option(
        metavar="PATH", parser=path, help="Score by the cross-entropy difference from this model."
    ),
]
Texts = Annotated[list[str] | None, Argument(help="Files or folders. Default: standard input.")]
LogZ = Annotated[
    str | None,
    one_of(
        "--log-z", get_args(schema.LogZ), "How to compute ln Z, if not in the model's default way"
    ),
]
LeaveOut = Annotated[
    bool, Option("--leave-out", help="Score training lines as if they had not been counted.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an output file that this command did not make.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]

"""Refuses two values for an option that takes one, since the parser would drop the first."""

from copy import copy

import typer

from nce_lm.base.errors import ConfigError
from nce_lm.cli.help import command_line_of

# A setting may be given again to override it, as wrappers do. These are the exceptions: they name
# something to read, so whoever gives two expects both to be used.
KEYS_OF_INPUTS = {
    "input.field",
    "classifier.label",
    "classifier.score",
    "vocabulary.file",
    "embeddings.teacher",
    "embeddings.paired_with",
}


def refuse_repeated_options(context: typer.Context, overridable: set[str]) -> None:
    """Raise ConfigError if an option that takes one value was given two different values.

    That is allowed for the `overridable` parameters. The parser keeps only the last value. To see
    them all, the command line is parsed again with options that collect every value.
    """
    collecting = copy(context.command)
    collecting.params = [copy(parameter) for parameter in context.command.params]
    single_valued = []
    for parameter in collecting.params:
        if parameter.param_type_name == "option" and not parameter.multiple:
            parameter.multiple = True
            single_valued.append(parameter)
    values, _, _ = collecting.make_parser(context).parse_args(command_line_of(context))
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
        message += " Only `filter`, `score` and `rescore` take several models."
    return ConfigError(message)

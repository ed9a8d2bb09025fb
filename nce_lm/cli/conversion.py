"""Converts the values of the simplest options, so that typer need not.

typer converts values with pydantic, which takes longer to import than numpy. Most values here are
text, switches or paths. Any other value, and any bad one, is still left to typer.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, get_args

import typer
from typer.core import TyperCommand, TyperGroup

Converter = Callable[[Any], object]

_CONVERTERS: dict[object, Converter] = {
    str: str,
    str | None: str,
    list[str]: list,
    list[str] | None: list,
    float | None: float,
}


class QuickCommand(TyperCommand):
    """A command whose parameters convert their simple values by themselves."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _take_over_conversion(self, ctx)
        return super().parse_args(ctx, args)


class QuickGroup(TyperGroup):
    """The same for a group of commands, whose only parameters are switches."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _take_over_conversion(self, ctx)
        return super().parse_args(ctx, args)


def _take_over_conversion(command: Any, context: Any) -> None:
    declared: dict[str, inspect.Parameter] = {}
    if command.callback:
        declared.update(inspect.signature(command.callback).parameters)
    for parameter in command.get_params(context):
        convert = None
        if parameter.name in declared:  # typer adds some of its own, such as --help.
            convert = _find_converter(parameter, declared[parameter.name].annotation)
        parameter.process_value = partial(_process_value, parameter, convert)


def _find_converter(parameter: Any, annotation: object) -> Converter | None:
    """Return the function that converts a value for the parameter, if one is enough."""
    value_type, declaration = get_args(annotation)
    if declaration.min is not None or declaration.max is not None:
        return None
    if declaration.parser is None:
        return _CONVERTERS.get(value_type)
    takes_one_value = parameter.nargs == 1 and not parameter.multiple
    if takes_one_value:
        parser: Converter = declaration.parser
        return parser
    return lambda values: list(map(declaration.parser, values))


def _process_value(parameter: Any, convert: Converter | None, context: Any, value: Any) -> object:
    """Stand in for the parameter's method `process_value`."""
    # What the user typed is a string, or a sequence of them. A switch or a default may be neither.
    needs_no_conversion = value is None or isinstance(value, bool | int)
    if needs_no_conversion and not parameter.required:
        return parameter.callback(context, parameter, value) if parameter.callback else value
    if convert and value and isinstance(value, str | tuple | list) and not parameter.callback:
        with suppress(ValueError, typer.BadParameter):
            return convert(value)
    return type(parameter).process_value(parameter, context, value)

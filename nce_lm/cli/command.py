"""The decorator that makes a function into a command.

typer builds a command from a function's signature. Most commands share many options that stand for
settings, so they name those in the decorator, which adds them to the signature that typer sees. The
function gets their values together, in a `Call`.
"""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import typer

from nce_lm.api.process import clear_leftovers
from nce_lm.base.names import command_line_names
from nce_lm.cli import options
from nce_lm.cli.help import fold_in_help
from nce_lm.cli.repeated import KEYS_OF_INPUTS, refuse_repeated_options
from nce_lm.cli.settings import OPTIONS, SettingOption
from nce_lm.cli.terminal import reporting
from nce_lm.config.keys import with_settings
from nce_lm.config.schema import Config
from nce_lm.devices.limits import allowed_cores
from nce_lm.storage.locating import locate_model

Command = Callable[..., None]

_MODEL_PARAMETERS = ("model", "models", "against")  # Every command calls its models so.


class Call(NamedTuple):
    """What every command gets as its first argument."""

    settings: dict[str, object]  # Those that were given as options, by key, such as "model.dim".
    started: float  # When the program started, by `time.monotonic`.

    @property
    def config(self) -> Config:
        """The default configuration, with the `settings` applied."""
        return with_settings(Config(), self.settings)

    @property
    def threads(self) -> int:
        return self.config.runtime.threads or allowed_cores()


def command(
    flags: str = "",
    table: Mapping[str, SettingOption] = OPTIONS,
    *,
    streams_results: bool = False,
    is_distributed: bool = False,
    folded: str = "",
) -> Callable[[Command], Command]:
    """Give a function the options of the table that `flags` lists, and --quiet.

    The function runs under `reporting`, which explains `streams_results` and `is_distributed`.
    `folded` lists options that short help only names, beyond those that it always folds.
    """
    setting_options = [table[flag] for flag in flags.split()]
    overridable = {
        option.parameter for option in setting_options if option.key not in KEYS_OF_INPUTS
    }

    def decorate(function: Command) -> Command:
        @wraps(function)
        def run(invocation: typer.Context, quiet: bool, **arguments: Any) -> None:
            with (
                command_line_names(),
                reporting(quiet, streams_results=streams_results, is_distributed=is_distributed),
            ):
                refuse_repeated_options(invocation, overridable)
                clear_leftovers()
                settings = _take_settings(setting_options, arguments)
                _locate_models(arguments)
                started = invocation.obj or time.monotonic()  # `app.main` passes it as `obj`.
                function(Call(settings, started), **arguments)

        run.__dict__["__signature__"] = _signature_for_typer(function, setting_options)
        fold_in_help(run, folded.split())
        return run

    return decorate


def _signature_for_typer(
    function: Command, setting_options: Sequence[SettingOption]
) -> inspect.Signature:
    """Return the function's signature without its `Call`, and with the decorator's parameters."""
    _, *parameters = inspect.signature(function).parameters.values()
    annotations = {option.parameter: option.annotation() for option in setting_options}
    annotations |= {"quiet": options.Quiet, "invocation": typer.Context}
    keyword_only = inspect.Parameter.KEYWORD_ONLY
    for name, annotation in annotations.items():
        parameter = inspect.Parameter(name, keyword_only, default=None, annotation=annotation)
        parameters.append(parameter)
    return inspect.Signature(parameters)


def _locate_models(arguments: dict[str, Any]) -> None:
    """Replace each model's name by its local path, which may mean downloading it."""
    for name in _MODEL_PARAMETERS:
        value = arguments.get(name)
        if isinstance(value, Path):
            arguments[name] = locate_model(value)
        elif value:
            arguments[name] = list(map(locate_model, value))


def _take_settings(
    setting_options: Sequence[SettingOption], arguments: dict[str, Any]
) -> dict[str, object]:
    """Remove those options' values from the arguments, and return the settings that they give."""
    settings: dict[str, object] = {}
    for option in setting_options:
        value = arguments.pop(option.parameter)
        if value is not None:
            settings |= option.parse(value)
    return settings

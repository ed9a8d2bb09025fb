"""Checks of Python arguments, for mistakes that would otherwise fail far from their cause."""

import operator
import os
from collections.abc import Iterable
from pathlib import Path

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.io.files import PathLike, Source, find_sources
from nce_lm.storage.locating import locate_model


def file_name(value: object, argument: str) -> str:
    """Return the value as a file's name. `argument` is the caller's name for it."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"`{argument}` takes a file's name, not a {type(value).__name__}.")
    return os.fsdecode(value)


def optional_file_name(value: object, argument: str) -> str | None:
    return None if value is None else file_name(value, argument)


def optional_model(value: object, argument: str) -> Path | None:
    """Return where the model is that the caller has named, which may have to be downloaded."""
    return None if value is None else locate_model(Path(file_name(value, argument)))


def find_files(files: Iterable[PathLike], argument: str) -> list[Source]:
    """Return the sources that a caller's files and folders stand for."""
    return find_sources(file_name(file, argument) for file in files)


def refuse_single_string(texts: Iterable[str]) -> None:
    """Raise TypeError for one string in place of many, since each character would be a text."""
    if isinstance(texts, str):
        raise TypeError("`texts` takes a list of strings. Put a single one in a list.")


def refuse_unless_string(value: object, argument: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"`{argument}` is one string, with spaces between its words.")


def refuse_negative_count(count: int) -> None:
    if operator.index(count) < 0:
        raise ConfigError("`count` must be 0 or more.")


def refuse_unknown_choice(value: str, choices: tuple[str, ...], argument: str) -> None:
    if value not in choices:
        raise ConfigError(f"`{argument}` cannot be {value!r}. {suggest_name(value, choices)}")

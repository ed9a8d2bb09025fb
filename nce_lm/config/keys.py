"""Reads and changes a `Config` by keys such as "model.dim", and parses values into their types.

A value may be text, as a file or an option gives it, or a Python object. Both are parsed from their
text, so a setting means the same wherever it comes from.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.base.names import setting_name
from nce_lm.config.schema import Config

# These are YAML's words for a boolean, and the numbers that Python and shell scripts use for one.
_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


def _read_annotations() -> dict[str, Any]:
    annotations = {}
    for section, section_class in get_type_hints(Config).items():
        for name, annotation in get_type_hints(section_class, include_extras=True).items():
            annotations[f"{section}.{name}"] = annotation
    return annotations


# This maps every key to its type annotation, in the order of the schema.
KEYS = _read_annotations()


def keys_starting_with(*prefixes: str) -> tuple[str, ...]:
    """Return the keys that start with any of the prefixes, in the order of the schema."""
    return tuple(key for key in KEYS if key.startswith(prefixes))


def get_setting(config: Config, key: str) -> Any:
    """Return the value of one setting."""
    return attrgetter(key)(config)


def get_settings(config: Config, keys: Iterable[str]) -> dict[str, Any]:
    """Return the values of some settings, by key."""
    return {key: get_setting(config, key) for key in keys}


def with_settings(config: Config, values: Mapping[str, object], origin: str = "") -> Config:
    """Return a copy of `config` with those values, which are first parsed by `parse_values`."""
    for key, value in parse_values(values, origin).items():
        section, name = key.split(".")
        new_section = replace(getattr(config, section), **{name: value})
        config = replace(config, **{section: new_section})
    return config


def fill_open_settings(config: Config, values: Mapping[str, object]) -> Config:
    """Return a copy of `config` that takes those values only for the settings that are None."""
    for_open_settings = {key: values[key] for key in values if get_setting(config, key) is None}
    return with_settings(config, for_open_settings)


def parse_values(values: Mapping[str, object], origin: str = "") -> dict[str, object]:
    """Return each value as its key's type. Raise ConfigError for an unknown key or a bad value.

    `origin` says where the values came from, such as a file and a line, to start that message.
    """
    prefix = f"{origin}: " if origin else ""
    parsed = {}
    for key, value in values.items():
        if key not in KEYS:
            message = f"{prefix}there is no setting '{key}'. {_suggest_key(key)}"
            raise ConfigError(message, setting=key)
        try:
            parsed[key] = _parse_value(value, KEYS[key])
        except ValueError as error:
            shown = "empty" if value in (None, "") else f"{value!r:.80}"
            message = f"{prefix}{setting_name(key)} cannot be {shown}: {error}"
            raise ConfigError(message, setting=key) from None
    return parsed


def _parse_value(value: object, annotation: Any) -> object:
    """Return a value as the annotated type, which may be `X | None`, or raise ValueError."""
    is_optional = NoneType in get_args(annotation)
    if value is None and is_optional:
        return None
    if value is None or value == "":
        raise ValueError("give it a value, or leave it out.")
    if is_optional:
        annotation = get_args(annotation)[0]
    return _parse_text(str(value), annotation)


def _parse_text(text: str, annotation: Any) -> object:
    if get_origin(annotation) is Annotated:
        plain_type, check = get_args(annotation)
        return check(_parse_text(text, plain_type))
    if get_origin(annotation) is Literal:
        choices = get_args(annotation)
        if text not in choices:
            raise ValueError(f"no such choice. {suggest_name(text, choices)}")
        return text
    if annotation is bool:
        return _parse_bool(text)
    if annotation is int:
        return _parse_int(text)
    if annotation is float:
        return _parse_float(text)
    return text


def _parse_bool(text: str) -> bool:
    if text.lower() in _TRUE_WORDS:
        return True
    if text.lower() in _FALSE_WORDS:
        return False
    raise ValueError("it must be true or false.")


def _parse_int(text: str) -> int:
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        number = float(text)
        if number.is_integer():  # as 1e6 is
            return int(number)
    raise ValueError("it must be a whole number.")


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("it must be a number.") from None


def _suggest_key(wrong: str) -> str:
    """Return a sentence that lists the keys of a bare section, or else offers the nearest key."""
    if section_keys := keys_starting_with(f"{wrong}."):
        return f"It is a section, with the keys {', '.join(section_keys)}."

    def likeness(key: str) -> float:
        # The last parts are also compared alone, to find a key that was put in the wrong section.
        whole = _similarity(wrong, key)
        last_part = _similarity(wrong.rpartition(".")[2], key.rpartition(".")[2])
        return whole + last_part

    return f"Did you mean '{max(KEYS, key=likeness)}'?"


def _similarity(first: str, second: str) -> float:
    import difflib  # Only an error needs it, so start-up does not wait for it.

    return difflib.SequenceMatcher(None, first, second).ratio()

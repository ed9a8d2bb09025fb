"""Checks `section.key` values against the schema, and applies them to a configuration."""

import dataclasses
import difflib
from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from nce_lm.config.schema import Config
from nce_lm.errors import ConfigError, suggest

KEYS: dict[str, Any] = {
    f"{section}.{name}": hint
    for section, schema in get_type_hints(Config).items()
    for name, hint in get_type_hints(schema, include_extras=True).items()
}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def updated(config: Config, values: Mapping[str, object], origin: str = "") -> Config:
    """`config` with those keys changed. Values may be text, as a file or an option gives them."""
    for key, value in checked(values, origin).items():
        section, name = key.split(".")
        changed = dataclasses.replace(getattr(config, section), **{name: value})
        config = dataclasses.replace(config, **{section: changed})
    return config


def settled(config: Config, values: Mapping[str, object]) -> Config:
    """`config` with those values for the keys that it leaves open."""
    return updated(config, {key: x for key, x in values.items() if value_of(config, key) is None})


def checked(values: Mapping[str, object], origin: str = "") -> dict[str, object]:
    """Each value as its key's type."""
    result, where = {}, f"{origin}: " if origin else ""
    for key, value in values.items():
        if key not in KEYS:
            raise ConfigError(f"{where}there is no setting '{key}'. {_suggest_key(key)}")
        try:
            result[key] = _checked(value, KEYS[key])
        except ValueError as error:
            shown = "empty" if value in (None, "") else f"{value!r:.80}"
            raise ConfigError(f"{where}{key} cannot be {shown}: {error}") from None
    return result


def keys_under(*prefixes: str) -> tuple[str, ...]:
    return tuple(key for key in KEYS if key.startswith(prefixes))


def value_of(config: Config, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


def _checked(value: object, hint: Any) -> object:
    arguments = get_args(hint)
    if NoneType in arguments:
        return None if value is None else _checked(value, arguments[0])
    if value is None or value == "":
        raise ValueError("give it a value, or leave it out.")
    if get_origin(hint) is Annotated:
        base, check = arguments
        return check(_checked(value, base))
    text = str(value)
    if get_origin(hint) is Literal:
        if text not in arguments:
            raise ValueError(f"no such choice. {suggest(text, arguments)}")
        return text
    if hint is bool:
        if text.lower() not in _BOOLEANS:
            raise ValueError("it must be true or false.")
        return _BOOLEANS[text.lower()]
    return text if hint is str else _number(text, hint)


def _number(text: str, kind: type[int] | type[float]) -> float:
    try:
        return kind(text)
    except ValueError:
        if kind is float:
            raise ValueError("it must be a number.") from None
    if not (number := float(_number(text, float))).is_integer():  # 1e6 is whole
        raise ValueError("it must be a whole number.")
    return int(number)


def _suggest_key(key: str) -> str:
    """The keys of a bare section, or the nearest key, even if it is in another section."""
    if inside := [known for known in KEYS if known.startswith(f"{key}.")]:
        return f"It is a section, with the keys {', '.join(inside)}."

    def likeness(known: str) -> float:
        pairs = ((key, known), (key.rpartition(".")[2], known.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return f"Did you mean '{max(KEYS, key=likeness)}'?"

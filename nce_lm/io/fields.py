"""Finds the value that `--field` names in a record, which may be nested.

In the field `a.b`, b is a key inside a, unless the record has a key that is spelt "a.b". If a is a
list of objects, as the messages of a chat are, the field has a value in each of them.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

# A message lists this many names at most, and cuts each to this length, so that it stays readable.
_MAX_LISTED_NAMES = 30
_MAX_NAME_LENGTH = 60
_MAX_LISTED_DEPTH = 30
_BEFORE_KEY = re.compile(r"\s*[{,]\s*")
_BEFORE_VALUE = re.compile(r"\s*:\s*")


def parse_lenient_json(record: str) -> object:
    """Parse JSON leniently. Integers become floats, since Python refuses very long ones."""
    return json.loads(record, strict=False, parse_int=float)


def find_field_keys(record: object, field: str) -> list[str] | None:
    """Return the keys that lead to a field, or None if the record has no such field.

    At each level, the longest key that leads to the field is chosen.
    """
    if isinstance(record, list):
        objects = (item for item in record if isinstance(item, Mapping))
        keys_in_objects = (find_field_keys(item, field) for item in objects)
        return next(filter(None, keys_in_objects), None) if record else [field]
    if not isinstance(record, Mapping):
        return None
    key_end = len(field)
    while key_end > 0:
        key = field[:key_end]
        if key in record:
            if key_end == len(field):
                return [key]
            inner_keys = find_field_keys(record[key], field[key_end + 1 :])
            if inner_keys is not None:
                return [key, *inner_keys]
        key_end = field.rfind(".", 0, key_end)
    return None


def get_field_value(record: Any, field: str) -> Any:
    """Return the value of a field, or None if the record has no such field."""
    keys = find_field_keys(record, field)
    return None if keys is None else _follow_keys(record, keys)


def get_field_text(record: Any, field: str) -> str | None:
    """Return the text in a field, or None if it has none. Each text in a list starts a line."""
    keys = find_field_keys(record, field)
    if keys is None:
        return None
    value = record
    for depth, key in enumerate(keys):
        if isinstance(value, list):
            return join_texts(value, keys[depth:])
        value = value[key]
    return value if isinstance(value, str) else None


def join_texts(value: Any, keys: Sequence[str]) -> str | None:
    """Return the texts that `edit_texts` finds as lines, or None if a list's items have none."""
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    edit_texts(value, keys, collect)
    has_only_nulls = not any(_follow_keys(value, keys) or ())
    return "\n".join(texts) if texts or has_only_nulls else None


def edit_texts(value: Any, keys: Sequence[str], edit: Callable[[str], str | None]) -> Any:
    """Return a copy of the value in which each text that the keys lead to has been edited.

    If `edit` returns None, the list's item that has the text is removed. In place of a text there
    may be a list of parts, of which those with the key "text" count, as in a chat with pictures.
    """
    if isinstance(value, str):
        return value if keys else edit(value)
    if isinstance(value, list) and value:
        objects = [(item, edit_texts(item, keys, edit)) for item in value]
        return [new for old, new in objects if new is not None or old is None] or None
    key, *inner_keys = keys or ["text"]
    if not isinstance(value, Mapping) or value.get(key) is None:
        return value
    edited = edit_texts(value[key], inner_keys, edit)
    return None if edited is None else {**value, key: edited}


def _follow_keys(value: Any, keys: Sequence[str]) -> Any:
    for depth, key in enumerate(keys):
        if isinstance(value, list):
            return [_follow_keys(item, keys[depth:]) for item in value]
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def find_field_span(record: str, field: str) -> tuple[int, int, list[str]]:
    """Return the offsets of the start and end of a field's value, in a record's JSON text.

    If the field is inside a list, they are those of the list. The third result is the keys that
    lead on from there, if any.

    If an object has a key twice, the last one counts, as it does in parsing.
    """
    # `parse_at(text, offset)` returns the JSON value that starts there, and the offset of its end.
    parse_at = json.JSONDecoder(strict=False, parse_int=float).raw_decode
    start = record.index("{")
    fields, end = parse_at(record, start)
    keys = find_field_keys(fields, field) or []
    while keys and record[start] == "{":
        wanted_key = keys.pop(0)
        # Go through the members of the object at `start`, and narrow the span to the wanted one.
        offset = start
        while separator := _BEFORE_KEY.match(record, offset):
            key, key_end = parse_at(record, separator.end())
            colon = _BEFORE_VALUE.match(record, key_end)
            assert colon
            _, offset = parse_at(record, colon.end())
            if key == wanted_key:
                start = colon.end()
                end = offset
    return start, end, keys


def describe_missing_text(record: Mapping[str, object], field: str) -> str:
    """Say why a record has no text, in words that complete the sentence "line 7 …"."""
    problem = "has no text in the field" if find_field_keys(record, field) else "has no field"
    return f"{problem} {field!r}. Its fields are: {quote_names(list_field_names(record))}"


def list_field_names(record: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yield the names of a record's fields, with dots between the keys of nested ones."""
    for key, value in record.items():
        if value and isinstance(value, list) and isinstance(value[0], Mapping):
            value = value[0]
        if value and isinstance(value, Mapping) and prefix.count(".") < _MAX_LISTED_DEPTH:
            yield from list_field_names(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def quote_names(names: Iterable[str]) -> str:
    """Return the first few names, quoted and joined by commas, for a message."""
    quoted = [repr(name)[:_MAX_NAME_LENGTH] for name in islice(names, _MAX_LISTED_NAMES)]
    return ", ".join(quoted) or "none"

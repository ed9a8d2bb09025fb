"""Finds the value that `--field` names in a record, which may be nested.

In the field `a.b`, b is a key inside a, unless the record has a key that is spelt "a.b".
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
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
    if keys is None:
        return None
    value = record
    for key in keys:
        value = value[key]
    return value


def find_field_span(record: str, field: str) -> tuple[int, int]:
    """Return the offsets of the start and end of a field's value, in a record's JSON text.

    If an object has a key twice, the last one counts, as it does in parsing.
    """
    # `parse_at(text, offset)` returns the JSON value that starts there, and the offset of its end.
    parse_at = json.JSONDecoder(strict=False, parse_int=float).raw_decode
    start = record.index("{")
    fields, end = parse_at(record, start)
    for wanted_key in find_field_keys(fields, field) or []:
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
    return start, end


def describe_missing_text(record: Mapping[str, object], field: str) -> str:
    """Say why a record has no text, in words that complete the sentence "line 7 …"."""
    problem = "has no text in the field" if find_field_keys(record, field) else "has no field"
    return f"{problem} {field!r}. Its fields are: {quote_names(list_field_names(record))}"


def list_field_names(record: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yield the names of a record's fields, with dots between the keys of nested ones."""
    for key, value in record.items():
        if value and isinstance(value, Mapping) and prefix.count(".") < _MAX_LISTED_DEPTH:
            yield from list_field_names(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def quote_names(names: Iterable[str]) -> str:
    """Return the first few names, quoted and joined by commas, for a message."""
    quoted = [repr(name)[:_MAX_NAME_LENGTH] for name in islice(names, _MAX_LISTED_NAMES)]
    return ", ".join(quoted) or "none"

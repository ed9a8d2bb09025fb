"""What `--field` names in a record. In `a.b`, b is inside a, unless the record has a key "a.b"."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

import msgspec

_MOST_LISTED = 30
_BEFORE_KEY, _BEFORE_VALUE = re.compile(r"\s*[{,]\s*"), re.compile(r"\s*:\s*")


def path_to(record: object, field: str) -> list[str] | None:
    """The keys that lead to it. At each level, the longest key that fits wins."""
    end = len(field)
    while isinstance(record, Mapping) and end > 0:
        if (key := field[:end]) in record:
            rest = [] if end == len(field) else path_to(record[key], field[end + 1 :])
            if rest is not None:
                return [key, *rest]
        end = field.rfind(".", 0, end)
    return None


def value_in(record: Any, field: str) -> Any:
    """None if it has none."""
    for key in (path := path_to(record, field)) or ():
        record = record[key]
    return record if path else None


def span_of(record: str, field: str) -> tuple[int, int]:
    """Where its value is in that JSON. Of equal keys the last counts."""
    parse, span = json.JSONDecoder(strict=False, parse_int=float).raw_decode, (record.index("{"), 0)
    for wanted in path_to(parse(record, span[0])[0], field) or ():
        end = span[0]
        while before := _BEFORE_KEY.match(record, end):
            key, end = parse(record, before.end())
            start = end + len((_BEFORE_VALUE.match(record, end) or "")[0])
            end = parse(record, start)[1]
            span = (start, end) if key == wanted else span
    return span


def values_in(records: list[bytes], field: str) -> list[Any] | None:
    """Of strict JSON, far sooner than by the json module. None if any is not."""
    with suppress(msgspec.MsgspecError, ValueError, RecursionError):
        if "." in field:
            return [value_in(record, field) for record in map(msgspec.json.decode, records)]
        return [record.value for record in map(_decoder_of(field).decode, records)]
    return None


@cache
def _decoder_of(field: str) -> msgspec.json.Decoder[Any]:
    kind = msgspec.defstruct("Record", [("value", str)], rename={"value": field}, gc=False)
    return msgspec.json.Decoder(kind)


def lacking(record: Mapping[str, object], field: str) -> str:
    """Completes "line 7 …"."""
    problem = "has no text in the field" if path_to(record, field) else "has no field"
    return f"{problem} {field!r}. Its fields are: {listed(names_in(record))}"


def names_in(record: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        if value and isinstance(value, Mapping) and prefix.count(".") < _MOST_LISTED:
            yield from names_in(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def listed(fields: Iterable[str]) -> str:
    return ", ".join(f"{field!r:.60}" for field in islice(fields, _MOST_LISTED)) or "none"

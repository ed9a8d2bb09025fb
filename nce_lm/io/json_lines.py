"""Takes the text out of many JSON records at once. This is the fast path for JSON Lines.

msgspec parses the records, and gives each text as its *literal*: the string as it is written, with
its quotes and escapes. The core then unquotes all the literals in one call, so no text ever becomes
a Python string. Anything unusual is left to the slow path, in raw_chunks.py, which explains errors.
"""

from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from nce_lm import core
from nce_lm.io.fields import get_field_text
from nce_lm.io.packed import PackedTexts

_PARSING_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)


def try_extract_texts(records: PackedTexts, field: str) -> PackedTexts | None:
    """Return the text in each record's field, followed by an LF. Each record is a line with its LF.

    Return None if any record is not strict JSON in valid UTF-8, or has no string in that field.
    """
    if not core.is_utf8(records.data):  # msgspec does not check what it does not decode.
        return None
    with suppress(*_PARSING_ERRORS):
        literals = _find_literals(_without_unicode_escapes(records), field)
        data, ends = core.unquote_json_strings(literals)
        return PackedTexts(data.tobytes(), ends)
    if "." in field:
        with suppress(*_PARSING_ERRORS):
            return _extract_by_dotted_keys(records, field)
    return None


def _extract_by_dotted_keys(records: PackedTexts, field: str) -> PackedTexts:
    """Parse each record in full, since a dot may be part of a key, or may lead into a list."""
    texts = []
    for record in map(msgspec.json.decode, records):
        text = get_field_text(record, field) if isinstance(record, dict) else None
        if text is None:
            raise ValueError("a record has no text")
        texts.append(text.encode() + b"\n")
    return PackedTexts.from_texts(texts)


def _without_unicode_escapes(records: PackedTexts) -> PackedTexts:
    """Return the same records with UTF-8 beyond ASCII, which msgspec reads far faster than \\u."""
    if b"\\" not in records.data:
        return records
    expanded = core.expand_unicode_escapes(records.data)
    if len(expanded) == len(records.data):
        return records
    return PackedTexts.from_lines(expanded.tobytes())


def _find_literals(records: PackedTexts, field: str) -> bytes:
    """Return the field's values in all the records, as they are written, and joined end to end."""
    decoder = _single_field_decoder(field)
    if are_lines_in_braces(records):
        # `decode_lines` takes no notice of line ends. But no JSON value has "}" and then "{" with
        # only a line end between them, so each line has at least one whole object.
        objects = decoder.decode_lines(records.data)
        if len(objects) != len(records):
            raise ValueError("a line has several records")
    else:
        objects = list(map(decoder.decode, records))
    get_value = attrgetter(".".join("value" for _ in field.split(".")))
    return b"".join(map(get_value, objects))


def are_lines_in_braces(lines: PackedTexts) -> bool:
    """Return whether every line starts with "{", and ends with "}" and then LF or CR LF."""
    data = np.frombuffer(lines.data, np.uint8)
    if not (data[lines.offsets[:-1]] == ord("{")).all():
        return False
    last_bytes = lines.ends - 2
    last_bytes -= data[last_bytes] == ord("\r")
    return bool((data[last_bytes] == ord("}")).all())


class _Refused:
    """No JSON value has this type, so a decoder refuses a record that has a field of it."""


@cache
def _single_field_decoder(field: str) -> msgspec.json.Decoder[Any]:
    """Return a decoder that skips all but the field, which is `.value.value` if that is "a.b".

    It takes every dot for a step into an object. It refuses a record with a key such as "a.b",
    since that would come first.
    """
    keys = field.split(".")
    value_type: Any = msgspec.Raw if all(keys) else _Refused
    for depth in reversed(range(len(keys))):
        fields: list[Any] = [("value", value_type)]
        key_by_name = {"value": keys[depth]}
        for end in range(depth + 2, len(keys) + 1):
            fields.append((f"dotted_{end}", _Refused, None))
            key_by_name[f"dotted_{end}"] = ".".join(keys[depth:end])
        value_type = msgspec.defstruct("Record", fields, rename=key_by_name, gc=False)
    return msgspec.json.Decoder(value_type)

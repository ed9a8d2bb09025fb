"""Turns whatever a record or a Python caller gives as a text's labels into a list of names."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from numbers import Number
from typing import Any

import numpy as np

from nce_lm.classifier.model import LABEL_PREFIX
from nce_lm.io.cleaning import clean_line

# An item of a list that was printed into a table's cell: a quoted string, or a bare word. Python
# puts commas between the items, and numpy only spaces.
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
_WHOLE_NUMBER_AS_FLOAT = re.compile(r"^(-?\d+)\.0$")
# What `ast.literal_eval` may raise for text that is no literal.
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def parse_labels(value: Any) -> list[str]:
    """Return the distinct label names in a value. None, NaN and the empty string have none.

    The value may be a string, a number, a date or a collection of those. A string may itself spell
    several labels, as "['a', 'b']" and "__label__a __label__b" do.
    """
    if hasattr(value, "tolist"):  # It is an array, or one of numpy's numbers.
        value = value.tolist()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")

    if isinstance(value, str):
        return _names_in_string(value)
    if isinstance(value, list | tuple):
        return _names_in_items(value)
    if isinstance(value, set | frozenset):
        return _names_in_items(sorted(value, key=str))
    if isinstance(value, float) and _is_widened_float32(value):
        # The float32 0.1 is named "0.1", and not "0.10000000149011612".
        shortest_spelling = str(np.float32(value))
        return [str(float(shortest_spelling))]
    if isinstance(value, Number | date):
        is_nan = value != value
        return [] if is_nan else _names_in_string(str(value))
    return []


def _names_in_string(text: str) -> list[str]:
    # Encoding replaces any lone surrogate, which could not be stored.
    text = clean_line(text).encode(errors="replace").decode()
    if not text:
        return []
    if text.startswith(LABEL_PREFIX):
        return _names_in_items(text.split(LABEL_PREFIX))
    if text.startswith("[") and text.endswith("]"):
        with suppress(*_LITERAL_ERRORS):  # Then the brackets are part of one name.
            items = [ast.literal_eval(item) for item in _LIST_ITEM.findall(text[1:-1])]
            return _names_in_items(items)
    return [_WHOLE_NUMBER_AS_FLOAT.sub(r"\1", text)]


def _names_in_items(items: Iterable[Any]) -> list[str]:
    names = []
    for item in items:
        names += parse_labels(item)
    return list(dict.fromkeys(names))


def _is_widened_float32(value: float) -> bool:
    """Return whether a number has a fractional part, and float32 holds it exactly."""
    return value % 1 > 0 and float(np.float32(value)) == value

"""Turns whatever a record or a Python caller gives as a text's labels into a list of names.

Some questions can be settled only by looking at all the labels. Those are in `label_sets.py`.
"""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date
from numbers import Number
from typing import Any

import numpy as np

from nce_lm.config.schema import LABEL_PREFIX
from nce_lm.io.cleaning import clean_line

# An item of a list that was printed into a table's cell: a quoted string, or a bare word. Python
# puts commas between the items, and numpy only spaces.
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
_WHOLE_NUMBER_AS_FLOAT = re.compile(r"^(-?\d+)\.0$")
# What `ast.literal_eval` may raise for text that is no literal.
_LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def parse_labels(value: Any) -> list[str] | None:
    """Return the distinct label names in a value, or None for None, NaN and the empty string.

    The value may be a string, a number, a date or a collection of those. A string may itself spell
    several labels, as "['a', 'b']", "[a, b]" and "__label__a __label__b" do. An empty collection
    says that the text has none of the labels, and gives an empty list.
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
        return None if is_nan else _names_in_string(str(value))
    return None


def _names_in_string(text: str) -> list[str] | None:
    # Encoding replaces any lone surrogate, which could not be stored.
    text = clean_line(text).encode(errors="replace").decode()
    if not text:
        return None
    if text.startswith(LABEL_PREFIX):
        return _names_in_items([name.rstrip(",;| ") for name in text.split(LABEL_PREFIX)])
    brackets = text[0] + text[-1]
    is_tuple = brackets == "()" and (text == "()" or text[1] in "'\"")
    if brackets in ("[]", "{}") or is_tuple:
        items = _split_printed_list(text[1:-1])
        if items is not None:
            return _names_in_items(items)
    return [_WHOLE_NUMBER_AS_FLOAT.sub(r"\1", text)]


def _split_printed_list(text: str) -> list[Any] | None:
    """Return the items between a list's brackets. Spark and SQL print strings without quotes.

    One such string gives None, since `[other]` may be a name. `label_sets.py` settles that.
    """
    with suppress(*_LITERAL_ERRORS):
        return [ast.literal_eval(item) for item in _LIST_ITEM.findall(text)]
    return [item.strip(' "') for item in text.split(",")] if "," in text else None


def _names_in_items(items: Iterable[Any]) -> list[str] | None:
    """Return the items' names. If there are items and none of them has a name, return None."""
    names = []
    has_items = False
    for item in items:
        has_items = True
        names += parse_labels(item) or []
    if has_items and not names:
        return None
    return list(dict.fromkeys(names))


def _is_widened_float32(value: float) -> bool:
    """Return whether a number has a fractional part, and float32 holds it exactly."""
    return value % 1 > 0 and float(np.float32(value)) == value

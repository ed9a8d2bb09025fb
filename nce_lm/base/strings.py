"""Prepares strings for a terminal or a JSON file."""

import json
import unicodedata
from typing import Any


def pluralise(noun: str, count: float) -> str:
    """Return the noun as it follows that count: "epoch" after 1, and "epochs" after any other."""
    return noun if count == 1 else f"{noun}s"


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 line" or "2,500 lines"."""
    return f"{count:,} {pluralise(noun, count)}"


def escape_unprintable(text: str) -> str:
    """Return the text with its unprintable characters escaped, as in a Python literal.

    Names and words come from users' files, and must not be able to send commands to a terminal.
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def cut_to_width(text: str, columns: int) -> str:
    """Return the text if it takes fewer than `columns` of a terminal, or else its start and "…"."""
    width = 0
    for index, char in enumerate(text):
        is_wide = unicodedata.east_asian_width(char) in ("W", "F")  # wide or full-width
        width += 2 if is_wide else 1
        if width >= columns:
            return f"{text[:index]}…"
    return text


def format_json(value: Any) -> str:
    """Return the text of an indented JSON file. Raise ValueError for NaN or an infinity.

    A run's JSON files are verified by writing them again, so this layout must not change.
    """
    return json.dumps(value, indent=2, allow_nan=False) + "\n"

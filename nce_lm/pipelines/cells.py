"""Writes users' text into a cell of CSV or TSV, so that it stays text."""

import re

from nce_lm.base.errors import printable

_FORMULA = re.compile(r"[=+\-@\t\r]")  # how a cell starts that a spreadsheet would evaluate
_NUMBER = re.compile(r"[-+](\d+\.?\d*(e[-+]?\d+)?|inf)")
# Control codes steer a terminal, and bidirectional embeddings, overrides and isolates reorder the
# cells after them.
_STEERING = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def as_cell(text: str, delimiter: str) -> str:
    """Return the text as it is to be written between two delimiters."""
    text = _STEERING.sub(lambda match: printable(match[0]), text)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"  # A spreadsheet takes this for text, and does not run it.
    if any(character in text for character in (delimiter, '"', "\n", "\r")):
        return '"' + text.replace('"', '""') + '"'
    return text

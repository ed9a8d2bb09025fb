"""Escapes users' text, so that a terminal or a spreadsheet shows it and does not obey it."""

import re

from nce_lm.base.strings import escape_unprintable

# The characters that steer a terminal, as ranges of code points with both ends included.
_STEERING_RANGES = (
    # The control codes, except tab, line feed and carriage return.
    (0x00, 0x08),
    (0x0B, 0x0C),
    (0x0E, 0x1F),
    (0x7F, 0x9F),
    # Bidirectional embeddings, overrides and isolates, which reorder the figures beside a word.
    (0x202A, 0x202E),
    (0x2066, 0x2069),
)
STEERING_CHARACTERS = "".join(
    "".join(map(chr, range(first, last + 1))) for first, last in _STEERING_RANGES
)

_STEERING = re.compile(f"[{STEERING_CHARACTERS}]")
_FORMULA_START = re.compile(r"[=+\-@\t\r]")  # A spreadsheet evaluates a cell that starts so.
_SIGNED_NUMBER = re.compile(r"[-+](\d+\.?\d*(e[-+]?\d+)?|inf)")


def escape_cell(text: str, delimiter: str) -> str:
    """Return the text as it is to be written in a cell of CSV or TSV."""
    text = _STEERING.sub(lambda match: escape_unprintable(match[0]), text)
    if _FORMULA_START.match(text) and not _SIGNED_NUMBER.fullmatch(text):
        text = f"'{text}"  # A spreadsheet takes this for text, and does not run it.
    if any(character in text for character in (delimiter, '"', "\n", "\r")):
        return '"' + text.replace('"', '""') + '"'
    return text

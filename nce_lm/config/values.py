"""Checks and parses the values of single settings.

The schema attaches a check to a setting's type, as in `Annotated[int, between(1, 64)]`. A check
returns the value to keep. Or it raises ValueError, with a sentence that `keys.py` puts after
"model.layers cannot be 0: ".
"""

import codecs
import math
import re
from collections.abc import Callable

from nce_lm.base import units
from nce_lm.base.errors import ConfigError
from nce_lm.base.names import option

_ONE_TO_TWENTY = "[1-9]|1[0-9]|20"


def between(low: float, high: float) -> Callable[[float], float]:
    """Return a check that a number is in that range, which includes both its ends."""

    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"it must be between {low:,} and {high:,}.")
        return value

    return check


def check_duration(value: str) -> str:
    if not 0 < units.parse_duration(value) < math.inf:
        raise ValueError("it must be a duration such as 90s, 15m, 2h or 1h30m.")
    return value


def check_encoding(value: str) -> str:
    """Return the standard name of a text encoding."""
    try:
        "a".encode(value)  # This fails for a codec that is not for text, such as hex.
        # This fails for one that cannot decode in the way that files are read, such as idna.
        codecs.getincrementaldecoder(value)("surrogateescape").decode(b"")
    except (LookupError, ValueError):
        raise ValueError("it must be a text encoding such as latin-1, cp1252 or gb18030.") from None
    return codecs.lookup(value).name


def check_device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", value):
        raise ValueError("it must be auto, cpu, cuda or cuda:N.")
    return value


def check_unknown_word(value: str) -> str:
    is_one_word = value.split() == [value] and value.isprintable()
    if not is_one_word or value in ("<s>", "</s>"):
        raise ValueError("it must be one word, other than <s> and </s>.")
    return value


def check_label_prefix(value: str) -> str:
    if value.split() != [value]:
        raise ValueError("it must be one word, such as __label__.")
    return value


def check_ngram_order(value: int) -> int:
    if value != 0 and not 2 <= value <= 8:
        raise ValueError("it must be from 2 to 8, or 0 for no counts.")
    return value


def check_ngram_lengths(value: str) -> str:
    if not parse_ngram_lengths(value):
        raise ValueError("it must be the shortest and the longest length, from 1 to 20, as in 3-6.")
    return value


def check_ngram_lengths_or_zero(value: str) -> str:
    return value if value == "0" else check_ngram_lengths(value)


def parse_ngram_lengths(value: str | None) -> range:
    """Return the lengths of character n-grams that "3-6" or "4" names. Other values name none."""
    match = re.fullmatch(f"({_ONE_TO_TWENTY})(?:-({_ONE_TO_TWENTY}))?", value or "")
    if not match:
        return range(0)
    shortest = int(match[1])
    longest = int(match[2]) if match[2] else shortest
    return range(shortest, longest + 1)


def parse_max_size(max_size: str | int | None) -> int | None:
    """Return the bytes that an export's `--max-size` allows, or None if no limit was given."""
    if max_size is None:
        return None
    byte_count = units.parse_size(str(max_size))
    if not byte_count:
        raise ConfigError(
            f"{option('--max-size')} cannot be {max_size!r}: it must be a size such as 100MB."
        )
    return byte_count

"""Labels that are numbers: ratings, and the marks that programs leave where one is missing."""

import math
import re
from collections.abc import Collection
from numbers import Number
from typing import Any

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import option

# What spreadsheets, pandas, R and databases write for a missing number, in lower case.
_MISSING = re.compile(r"|-?nan|-?inf|n/?a|n\.a\.|<na>|null|none|\\n|[-–—?.]|#n/a|#[\w/]+[!?]")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?%?", re.ASCII | re.IGNORECASE)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MAX_SCORE = 1e30  # The model holds it as a float32.

# More fractional numbers than this are ratings, and not the names of classes. Half stars make ten.
_MAX_FRACTIONAL_CLASSES = 20
_MIN_REFUSED_CLASSES = 6


def is_number(name: str) -> bool:
    return _NUMBER.fullmatch(name) is not None


def marks_missing_number(name: str) -> bool:
    return _MISSING.fullmatch(name.lower()) is not None


class ScoreParser:
    """Reads the scores of one set of files."""

    def __init__(self) -> None:
        self._has_decimal_commas = False
        self._has_decimal_points = False
        self._doubtful_text: str | None = None  # A number such as 1,250.

    def parse(self, value: Any) -> float | None:
        """Return the number in a value, or None if it is missing.

        Raise a ValueError, whose message completes the sentence "line 7 …", if it is no number.
        """
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if hasattr(value, "tolist"):  # It is one of numpy's numbers.
            value = value.tolist()
        if value is None:
            return None
        if isinstance(value, str):
            return self._parse_text(value.strip().replace("\N{MINUS SIGN}", "-"))
        if not isinstance(value, Number) or isinstance(value, complex):
            raise ValueError(f"has the score {value!r:.60}, which is not a number")
        return _checked(value)

    def add(self, later: "ScoreParser") -> None:
        """Take note of what another parser has seen in the next part of the files."""
        self._has_decimal_commas |= later._has_decimal_commas
        self._has_decimal_points |= later._has_decimal_points
        self._doubtful_text = later._doubtful_text or self._doubtful_text

    def refuse_if_ambiguous(self, name: str) -> None:
        """Raise NceLmError if a comma in the scores may have separated thousands."""
        if self._doubtful_text and (self._has_decimal_points or not self._has_decimal_commas):
            raise NceLmError(
                f"{name} has the score {self._doubtful_text}, whose comma may separate thousands "
                "or decimals. Write the scores with no commas."
            )

    def _parse_text(self, text: str) -> float | None:
        if marks_missing_number(text):
            return None
        if not is_number(text):
            raise ValueError(f"has the score {text!r:.60}, which is not a number")
        if _THOUSANDS_OR_DECIMALS.fullmatch(text):
            self._doubtful_text = text
        else:
            self._has_decimal_commas |= "," in text
            self._has_decimal_points |= "." in text
        return _checked(float(text.replace(",", ".").removesuffix("%")))


def _checked(number: Any) -> float | None:
    if number != number or number in (math.inf, -math.inf):
        return None
    if abs(number) > _MAX_SCORE:
        raise ValueError(f"has a score of over {_MAX_SCORE:g}, which is the limit")
    return float(number)


def refuse_ratings_as_labels(names: Collection[str], num_examples: int, source_name: str) -> None:
    """Raise NceLmError if the labels are plainly measurements, and not the names of classes."""
    if len(names) < _MIN_REFUSED_CLASSES or not all(map(is_number, names)):
        return
    has_fractions = any(re.search(r"[.,]\d*[1-9]", name) for name in names)
    are_many = len(names) > _MAX_FRACTIONAL_CLASSES
    rarely_recur = 2 * len(names) > num_examples
    if has_fractions and (are_many or rarely_recur):
        raise NceLmError(
            f"the labels of {source_name} are {len(names):,} different numbers, such as "
            f"{next(iter(names))}. To learn a number, use {option('--score')} in place of "
            f"{option('--label')}. If they are classes, put a letter before each."
        )

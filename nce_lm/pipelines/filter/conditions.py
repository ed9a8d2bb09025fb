"""Parses the conditions of `--where`, such as `en>=0.8`."""

import math
import re
from typing import NamedTuple

from nce_lm.base.errors import ConfigError

_CONDITION = re.compile(r"(?P<name>.+)(?P<relation>>=|<=)(?P<number>[^<>=]+)")


class Condition(NamedTuple):
    """A bound on one figure of a record."""

    spelling: str  # As the user wrote it.
    name: str  # A label, "score", or a language model's measure.
    bounds: tuple[float | None, float | None]  # The lower and the upper. One of them is None.


def parse_condition(spelling: str) -> Condition:
    """Return the condition that the user wrote, or raise ConfigError."""
    match = _CONDITION.fullmatch(spelling.strip())
    bound = _parse_number(match["number"]) if match else None
    if not match or bound is None:
        raise ConfigError(
            f"--where cannot be {spelling!r:.60}. Give a label, score or a measure, then >= or <=, "
            "and then a number, as in --where 'en>=0.8'. Keep the quotes, or the shell will take "
            "the > for its own."
        )
    bounds = (bound, None) if match["relation"] == ">=" else (None, bound)
    return Condition(spelling.strip(), match["name"].strip(), bounds)


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None

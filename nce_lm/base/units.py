"""Formats and parses durations and sizes, as people read and write them."""

import math
import re
from decimal import Decimal

from nce_lm.base.strings import pluralise

_SECONDS_IN_UNIT = {"d": 24 * 60 * 60, "h": 60 * 60, "min": 60, "m": 60, "s": 1}
_NUMBER_AND_TIME_UNIT = r"(\d+(?:\.\d+)?|\.\d+) ?(d|h|min|m|s) ?"

_SIZE_PREFIXES = "kmgt"
_SIZE = r"(?P<number>\d{1,15}\.?\d{0,15}|\.\d{1,15}) ?(?:(?P<prefix>[kmgt])(?P<binary>i?))?b?"


def format_duration(seconds: float) -> str:
    """Return a duration with about two significant figures, such as "4.2 s" or "37 min"."""
    if seconds < 9.5:
        return f"{max(seconds, 0.1):.1f} s"
    if seconds < 100:
        return f"{seconds:.0f} s"
    minutes = seconds / 60
    if minutes < 9.5:
        return f"{minutes:.1f} min"
    if minutes < 100:
        return f"{minutes:.0f} min"
    return f"{seconds / 3600:,.1f} h"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "90", "90s" or "1h30m", or NaN if it is not one."""
    if not re.search("[a-z]", text):
        text += "s"
    if not re.fullmatch(f"(?:{_NUMBER_AND_TIME_UNIT}){{1,4}}", text):
        return math.nan
    terms = re.findall(_NUMBER_AND_TIME_UNIT, text)
    return sum(float(number) * _SECONDS_IN_UNIT[unit] for number, unit in terms)


def format_epochs(count: float) -> str:
    """Return a number of epochs with its unit, such as "1 epoch" or "0.25 epochs"."""
    return f"{count:.3g} {pluralise('epoch', count)}"


def format_size(byte_count: float) -> str:
    """Return a size in decimal units, such as "1.5 MB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count:.0f} bytes"


def format_size_rounded_up(byte_count: int) -> str:
    """Return a size such as "1.51MB", rounded up so that it is enough if given back as a limit."""
    if byte_count >= 10**9:
        unit, scale = "GB", 10**9
    elif byte_count >= 10**6:
        unit, scale = "MB", 10**6
    else:
        unit, scale = "kB", 10**3
    return f"{math.ceil(100 * byte_count / scale) / 100:g}{unit}"


def parse_size(text: str) -> int:
    """Return the bytes in a size such as "100MB", "1.5 GiB" or "2500", or 0 if it is not one."""
    match = re.fullmatch(_SIZE, text.strip().lower())
    if not match:
        return 0
    number = Decimal(match["number"])
    if not match["prefix"]:
        return int(number)
    base = 1024 if match["binary"] else 1000
    return int(number * base ** (1 + _SIZE_PREFIXES.index(match["prefix"])))

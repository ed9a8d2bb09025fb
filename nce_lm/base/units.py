"""Quantities as people read them."""

import math
import re
import unicodedata
from decimal import Decimal
from itertools import accumulate

LN_2, LN_10 = math.log(2), math.log(10)

# Of a perplexity. A long unknown word can pass it, and must not give a figure that JSON lacks.
LARGEST_LOG = 300 * LN_10
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


def perplexity_of(nats: float, tokens: int) -> float:
    if not tokens:
        return math.nan
    return math.exp(min(nats / tokens, LARGEST_LOG)) if math.isfinite(nats) else nats


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 9.5 else f"{max(seconds, 0.1):.1f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min" if seconds >= 570 else f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:,.1f} h"


def epochs(count: float) -> str:
    return f"{count:.3g} epoch{'s' * (count != 1)}"


def size(byte_count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count:.0f} bytes"


def size_at_least(byte_count: int) -> str:
    """Rounded up, as `bytes_in` reads it."""
    unit = next((unit for unit in ("GB", "MB") if byte_count >= _UNITS[unit[0].lower()]), "kB")
    return f"{math.ceil(100 * byte_count / _UNITS[unit[0].lower()]) / 100:g}{unit}"


def bytes_in(size: str) -> int:
    """Of "100MB", "1.5 GiB" or "2500"; 0 for anything else."""
    match = re.fullmatch(
        r"(\d{1,15}\.?\d{0,15}|\.\d{1,15}) ?(?:([kmgt])(i?))?b?", size.strip().lower()
    )
    if not match:
        return 0
    scale = 1024 ** (1 + "kmgt".index(match[2])) if match[3] else _UNITS.get(match[2], 1)
    return int(Decimal(match[1]) * scale)


def cut_to_width(text: str, columns: int) -> str:
    """Of a terminal, where some characters take two."""
    widths = accumulate(1 + (unicodedata.east_asian_width(x) in "WF") for x in text)
    fitting = sum(width < columns for width in widths)
    return text if fitting == len(text) else f"{text[:fitting]}…"

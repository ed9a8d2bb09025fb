"""Quantities as people read them."""

import math

LN_10 = math.log(10)

_LARGEST_LOG = 700.0  # a little more, and exp overflows


def perplexity_of(nats: float, tokens: int) -> float:
    if not tokens:
        return math.nan
    return math.inf if nats / tokens > _LARGEST_LOG else math.exp(nats / tokens)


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

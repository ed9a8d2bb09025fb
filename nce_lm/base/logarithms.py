"""Converts nats, in which all scores are computed, to the units that people quote."""

import math

LN_2 = math.log(2)  # nats in a bit
LN_10 = math.log(10)  # nats in a decimal digit

# A perplexity is capped at 1e300. The spelling of a long unknown word can cost more than that, and
# would give an infinity, which JSON cannot hold.
MAX_LOG_PERPLEXITY = 300 * LN_10


def perplexity_from_nats(nats: float, tokens: int) -> float:
    """Return exp(nats / tokens), where `nats` is the tokens' summed negative log-probability.

    The result is NaN for no tokens. If `nats` is not finite, it is returned as it is.
    """
    if not tokens:
        return math.nan
    if not math.isfinite(nats):
        return nats
    return math.exp(min(nats / tokens, MAX_LOG_PERPLEXITY))

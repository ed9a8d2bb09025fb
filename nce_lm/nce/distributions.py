"""The noise distributions that need no history, as numbers. Word vectors use them without torch."""

import math
from collections.abc import Callable

import numpy as np

from nce_lm.base.arrays import Doubles, Floats, Integers

UNSHARED_SAMPLES = 25  # k by default, where each token has noise of its own


def _unigram(unigram: Doubles, power: float) -> Doubles:
    weights = unigram**power
    return weights / float(weights.sum())


def _uniform(unigram: Doubles, power: float) -> Doubles:
    return np.full(len(unigram), 1 / len(unigram))


def _log_uniform(unigram: Doubles, power: float) -> Doubles:
    """Zipf's law by frequency rank r: ln((r + 2) / (r + 1)) / ln(V + 1)."""
    ranks = np.argsort(-unigram, kind="stable").argsort()
    return np.log1p(1 / (ranks + 1)) / math.log1p(len(unigram))


# q, from the words' frequencies and noise.power. It must be positive for every word.
DISTRIBUTIONS: dict[str, Callable[[Doubles, float], Doubles]] = {
    "unigram": _unigram,
    "uniform": _uniform,
    "log-uniform": _log_uniform,
}


def alias_table(probabilities: Doubles) -> tuple[Doubles, Integers]:
    """For each of V equal cells, the share that its own word keeps, and who gets the rest.

    This is Vose's sweep without the loop. Lay the light words' deficits end to end, and likewise
    the heavy words' surpluses: a heavy word fills each deficit that starts within its surplus, and
    what it overpays is made up by the next heavy word.
    """
    keep = probabilities * len(probabilities)
    alias = np.arange(len(keep))
    light, heavy = np.flatnonzero(keep < 1), np.flatnonzero(keep >= 1)
    if len(light) and len(heavy):
        deficits = np.concatenate([[0], np.cumsum(1 - keep[light])])
        surpluses = np.cumsum(keep[heavy] - 1)
        alias[light] = heavy[
            surpluses.searchsorted(deficits[:-1], "right").clip(max=len(heavy) - 1)
        ]
        paid = deficits[deficits.searchsorted(surpluses).clip(max=len(light))]
        keep[heavy] = 1 - (paid - surpluses)
        alias[heavy[:-1]] = heavy[1:]
    return keep, alias


def inclusion_probabilities(unigram: Doubles, size: int) -> Doubles:
    """π = min(1, c·u) with Σπ = size, for a `unigram` in falling order."""
    if size >= len(unigram):
        return np.ones_like(unigram)
    tails = np.cumsum(unigram[::-1])[::-1][:size]
    scales = (size - np.arange(size)) / tails  # c, if the words before each one are certain
    scale: float = scales[np.argmax(scales * unigram[:size] <= 1)]
    return np.minimum(1, scale * unigram)


def shortlist_weights(unigram: Doubles, size: int, phase: float = 0.5) -> Floats:
    """1/π for the words of a systematic sample, and 0 for the others. `phase` picks the sample."""
    inclusion = inclusion_probabilities(unigram, size)
    listed = np.diff(np.floor(np.cumsum(inclusion) + phase), prepend=0) > 0
    return np.where(listed, 1 / inclusion, 0).astype(np.float32)

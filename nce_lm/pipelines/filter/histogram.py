"""The histogram of values that `filter --preview` draws, with a row for each bin.

A bin is named by its upper edge, and includes that edge. The last bin has no upper edge.
"""

import math
from collections.abc import Iterator

import numpy as np

from nce_lm.base.arrays import Doubles, Integers
from nce_lm.pipelines.filter.criteria import PROBABILITY, SCORE, Criteria
from nce_lm.pipelines.filter.ranking import Ranking

_NUM_BINS = 12
_TAIL_FRACTION = 0.005  # So many of the values at each end have no say in where the edges are.
# Junk can lie so far out that all the other records would fall into one bin. So the edges reach
# only so many times as far above the median as they do below it.
_MAX_SKEW = 3
_TEXT_WIDTH = 43  # The number of characters in a row before its bar.
_KEPT_BAR = "█"
_DROPPED_BAR = "░"


def histogram_rows(
    ranking: Ranking, criteria: Criteria, highest_kept: float, unit: str, width: int
) -> Iterator[str]:
    """Yield a heading and a row for each bin, none of them over `width` characters."""
    edges = _with_edges_at_bounds(_regular_edges(ranking, criteria), criteria.low, highest_kept)
    counts = _count_values(ranking, edges)
    fractions_so_far = counts.cumsum() / ranking.count

    direction = "from" if criteria.is_negated else "up to"
    title = f"{criteria.value_name} {direction}"
    yield f"{title:>19} {unit + 's':>12} {'so far':>7}"
    for edge, count, fraction in zip(edges, counts, fractions_so_far, strict=True):
        symbol = _KEPT_BAR if criteria.low <= edge <= highest_kept else _DROPPED_BAR
        bar = symbol * math.ceil((width - _TEXT_WIDTH) * count / counts.max())
        yield f"{_edge_label(edge, criteria):>19} {count:12,} {fraction:7.1%}  {bar}".rstrip()


def _regular_edges(ranking: Ranking, criteria: Criteria) -> Doubles:
    """Return the edges between the bins, evenly spaced on a linear or a logarithmic scale."""
    if criteria.by == PROBABILITY:  # A probability has ten bins, each of width 0.1.
        return np.linspace(-1, 0, 11)[1:-1]

    num_in_tail = int(_TAIL_FRACTION * ranking.count)
    lowest = ranking.value_at(num_in_tail)
    median = ranking.value_at(ranking.count // 2)
    highest = ranking.value_at(ranking.count - 1 - num_in_tail)
    if criteria.by == SCORE:
        return np.linspace(lowest, highest, _NUM_BINS + 1)[1:-1]
    if criteria.has_against or lowest <= 0:
        top = min(highest, median + _MAX_SKEW * (median - lowest))
        return np.linspace(lowest, top, _NUM_BINS + 1)[1:-1]
    log_top = min(np.log(highest), np.log(median) + _MAX_SKEW * np.log(median / lowest))
    return np.geomspace(lowest, np.exp(log_top), _NUM_BINS + 1)[1:-1]


def _with_edges_at_bounds(edges: Doubles, lowest_kept: float, highest_kept: float) -> Doubles:
    """Move the nearest edge to each bound, so that a bin is wholly kept or wholly dropped.

    The last bin's edge, which is infinity, is added too.
    """
    just_too_low = np.nextafter(lowest_kept, -math.inf)
    bounds = [bound for bound in (just_too_low, highest_kept) if math.isfinite(bound)]
    for bound in bounds:
        edges = np.delete(edges, np.abs(edges - bound).argmin())
    return np.unique([*edges, *bounds, math.inf])


def _count_values(ranking: Ranking, edges: Doubles) -> Integers:
    counts = np.zeros(len(edges), np.int64)
    for _, block in ranking.blocks():
        bins = edges.searchsorted(block[~np.isnan(block)])
        counts += np.bincount(bins, minlength=len(edges))
    return counts


def _edge_label(edge: float, criteria: Criteria) -> str:
    if edge < math.inf:
        return f"{criteria.as_shown(edge):z.4g}"  # The z shows -0 as 0.
    return "less" if criteria.is_negated else "more"

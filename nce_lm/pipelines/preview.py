"""`nce-lm filter --preview`: what a cut-off would do, as a histogram and a few lines."""

import math
import shutil
from collections.abc import Iterator
from functools import partial

import numpy as np

from nce_lm.base.errors import NceLmError, printable
from nce_lm.base.units import cut_to_width
from nce_lm.io.files import name_of
from nce_lm.io.raw_chunks import Damage
from nce_lm.pipelines.filter import Criteria, ranked_values, summary
from nce_lm.pipelines.pipeline import Reader
from nce_lm.pipelines.ranking import BLANK, Ranking
from nce_lm.pipelines.shards import Destination

_BINS = 12
_TAIL = 0.005  # of the lines at each end, which share the outer bins
_LINES = 3  # from each place


def preview(criteria: Criteria, destination: Destination) -> str:
    files = destination.values(partial(ranked_values, criteria.by))
    passing = criteria.ranking(files, destination.pipeline)
    ranking, cuts = Ranking(files, high=BLANK / 2), criteria.cuts(passing)
    if not ranking.count:
        raise NceLmError(f"{name_of(destination.pipeline.sources)} has no text to show.")
    high = min(cuts[-1].highest if criteria.share is not None else math.inf, criteria.high)
    high = math.inf if high == BLANK else high
    places = {"Best": (-math.inf, 1), "Worst": (math.inf, -1)}
    under, over, lower = (
        ("under", "over", "lower") if criteria.sign > 0 else ("over", "under", "upper")
    )
    if math.isfinite(criteria.low):
        places[f"Dropped, just {under} the {lower} bound"] = (
            np.nextafter(criteria.low, -math.inf),
            -1,
        )
        places[f"Kept, just {over} it"] = criteria.low, 1
    if math.isfinite(high):
        places[f"Kept, just {under} the cut-off"] = high, -1
        places[f"Dropped, just {over} it"] = np.nextafter(high, math.inf), 1
    elif not math.isfinite(criteria.low):
        places["In the middle"] = ranking.at(ranking.count // 2)[0], 1
    places["Worst"] = places.pop("Worst")
    examples = {title: _nearest(ranking, *place) for title, place in places.items()}
    texts = _texts_at({at for x in examples.values() for at in x.values()}, destination.pipeline)
    width = max(shutil.get_terminal_size().columns, 60)
    rows = [*_histogram(ranking, criteria, high, width)]
    for title, found in examples.items():
        shown = (
            f"{criteria.sign * x:10.4g}  {printable(texts[at])}" for x, at in sorted(found.items())
        )
        rows += ["", title, *(cut_to_width(row, width) for row in shown)] if found else []
    taken, start = np.zeros(len(cuts), np.int64), 0
    for block in passing.blocks():
        taken += [cut.takes(block, start).sum() for cut in cuts]
        start += len(block)
    counts = np.diff(taken, prepend=0).tolist()
    return "\n".join([*rows, "", *summary(criteria, counts, start, cuts, "Would keep")])


def _histogram(ranking: Ranking, criteria: Criteria, high: float, width: int) -> Iterator[str]:
    tail = int(_TAIL * ranking.count)
    least, median, most = (
        ranking.at(x)[0] for x in (tail, ranking.count // 2, ranking.count - 1 - tail)
    )
    # Junk can lie so far out that all the other lines would share one bin.
    if criteria.sign < 0:
        edges = np.linspace(-1, 0, 11)[1:-1]
    elif criteria.has_against or least <= 0:
        edges = np.linspace(least, min(most, median + 3 * (median - least)), _BINS + 1)[1:-1]
    else:
        top = np.exp(min(np.log(most), np.log(median) + 3 * np.log(median / least)))
        edges = np.geomspace(least, top, _BINS + 1)[1:-1]
    bounds = [x for x in (np.nextafter(criteria.low, -math.inf), high) if math.isfinite(x)]
    for bound in bounds:  # it takes the place of an edge, so that no bin is on both sides of it
        edges = np.delete(edges, np.abs(edges - bound).argmin())
    edges = np.unique([*edges, *bounds, math.inf])
    counts = np.zeros(len(edges), np.int64)
    for block in ranking.blocks():
        counts += np.bincount(edges.searchsorted(block[~np.isnan(block)]), minlength=len(edges))
    title = criteria.measure + (" up to" if criteria.sign > 0 else " from")
    yield f"{title:>19} {'lines':>12} {'so far':>7}"
    for edge, count, total in zip(edges, counts, counts.cumsum() / ranking.count, strict=True):
        bar = ("█" if criteria.low <= edge <= high else "░") * math.ceil(
            (width - 43) * count / counts.max()
        )
        label = (
            f"{criteria.sign * edge + 0:.4g}"
            if edge < math.inf
            else "more"
            if criteria.sign > 0
            else "less"
        )
        yield f"{label:>19} {count:12,} {total:7.1%}  {bar}".rstrip()


def _nearest(ranking: Ranking, value: float, direction: int) -> dict[float, int]:
    """The first few distinct values from there on, upwards or downwards, each with a place."""
    found: dict[float, int] = {}
    start = 0
    for block in ranking.blocks():
        places = np.flatnonzero(direction * block >= direction * value)
        _, firsts = np.unique(direction * block[places], return_index=True)
        found = {float(block[at]): start + int(at) for at in places[firsts[:_LINES]]} | found
        start += len(block)
    return {x: found[x] for x in sorted(found, reverse=direction < 0)[:_LINES]}


def _texts_at(places: set[int], pipeline: Reader) -> dict[int, str]:
    texts, start = dict[int, str](), 0
    for batch in pipeline.batches("Reading", is_whole=False):
        if wanted := [at for at in places if 0 <= at - start < len(batch.numbers)]:
            own = [*batch.texts(pipeline.input, Damage())]
            texts |= {
                at: " ".join((own[at - start] or b"")[:2000].decode(errors="ignore").split())
                for at in wanted
            }
        start += len(batch.numbers)
    return texts

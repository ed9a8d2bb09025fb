"""Applies a measure, such as perplexity, to a pipeline's batches, for `score` and `filter`.

The measures themselves are defined in `lm/scoring/filter_measures.py`. Add a new one there.
"""

from collections.abc import Iterable, Iterator

from nce_lm.base.arrays import Doubles
from nce_lm.base.errors import ConfigError
from nce_lm.lm.scoring import filter_measures
from nce_lm.lm.scoring.filter_measures import JUNK, measure_values
from nce_lm.pipelines.junk import with_junk_values
from nce_lm.pipelines.pipeline import ScoredBatch

MEASURE_NAMES = tuple(filter_measures.MEASURES)


def with_values(batches: Iterable[ScoredBatch], by: str) -> Iterator[tuple[ScoredBatch, Doubles]]:
    """Yield each batch with its records' values by the measure of that name."""
    if by == JUNK:
        yield from with_junk_values(batches)
        return
    for scored in batches:
        yield scored, measure_values(by, scored.scores, *scored.other_scores)


def refuse_if_incomparable(by: str, has_against: bool) -> None:
    """Raise ConfigError if `--against` is given, and `by` is a measure that cannot compare models.

    `by` may also be a format of `score` that is no measure, which is let through.
    """
    measure = filter_measures.MEASURES.get(by)
    if has_against and measure is not None and measure.compare is None:
        raise ConfigError(f"{by} cannot compare two models. With --against, choose bits-per-byte.")

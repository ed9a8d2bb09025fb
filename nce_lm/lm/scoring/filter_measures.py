"""The measures that `filter --by` ranks records by.

A *measure* turns a language model's scores into one *value* for each record. Lower is better.

To add one, write a function from `Scores` to an array with a value for each record, and give it a
name in `MEASURES`. That table is the only list of them: `filter --by`, `score --format`, their
help, `Model.judge` and the datatrove filter all read it. The function need not think of skipped,
blank or repetitive records, which its callers deal with.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.base.errors import ConfigError, suggest_name
from nce_lm.lm.scoring.scores import Scores

PERPLEXITY = "perplexity"
JUNK = "junk"
DEFAULT_MEASURE = PERPLEXITY

# `junk` adds this many bits to every line, so that a short line has more to prove.
LINE_BITS = 40

# A record is repetitive if the document cache saves more than this fraction of its cost. For prose,
# the fraction is about 0.05.
_MAX_REPETITION = 0.4
_MIN_REPETITIVE_TOKENS = 10  # A shorter record may be cheap by chance.


@dataclass(frozen=True)
class Measure:
    """How to compute the values of a batch of records, as an array of shape [records]."""

    compute: Callable[[Scores], Doubles]
    # Under `--against` this replaces `compute`, and is also given the other model's scores. If it
    # is None, `--against` is refused.
    compare: Callable[[Scores, Scores], Doubles] | None = None


def _perplexity(scores: Scores) -> Doubles:
    return scores.perplexities


def _cross_entropy_difference(scores: Scores, against: Scores) -> Doubles:
    return scores.differences(against)


def _bits_per_byte(scores: Scores) -> Doubles:
    # Adding 0.0 turns the -0.0 of a fragment that has no tokens into 0.0.
    return (scores.bits + 0.0) / scores.byte_counts


def _bits_per_byte_difference(scores: Scores, against: Scores) -> Doubles:
    return (scores.bits - against.bits) / scores.byte_counts


def _junk_of_lone_line(scores: Scores) -> Doubles:
    """Return `junk` for lines without neighbours. `pipelines/junk.py` takes those into account."""
    return (scores.bits + LINE_BITS) / scores.byte_counts


MEASURES = {
    PERPLEXITY: Measure(_perplexity, compare=_cross_entropy_difference),
    "bits-per-byte": Measure(_bits_per_byte, compare=_bits_per_byte_difference),
    JUNK: Measure(_junk_of_lone_line),
}


def measure_values(by: str, scores: Scores, against: Scores | None = None) -> Doubles:
    """Return each record's value by the measure of that name, or NaN if it was skipped.

    `against` is another model's scores of the same records.
    """
    measure = MEASURES[by]
    if against is None:
        values = measure.compute(scores)
    else:
        assert measure.compare
        values = measure.compare(scores, against)
    return np.where(np.isnan(scores.log_probs), np.nan, np.asarray(values, np.float64))


def refuse_unknown_measure(by: str) -> None:
    """Raise ConfigError unless `by` names a measure for texts that are judged one by one.

    That is how Python judges them, so `junk`, which depends on a line's neighbours, is refused.
    """
    names = [name for name in MEASURES if name != JUNK]
    if by not in names:
        raise ConfigError(f"`by` cannot be {by!r}. {suggest_name(by, names)}")


def are_blank(scores: Scores) -> Booleans:
    """Return which records have nothing but a line end. A skipped record is not blank."""
    is_blank: Booleans = (scores.byte_counts == 1) & ~np.isnan(scores.log_probs)
    return is_blank


def are_repetitive(scores: Scores) -> Booleans:
    """Return which records only repeat themselves.

    Such a record is so easy to predict that it would seem the best of all. So a filter gives it
    the value infinity, which ranks it last.
    """
    is_repetitive = core.flag_repetitive_records(scores.text, scores.byte_counts).view(bool)
    if scores.repetitions is not None:
        is_long_enough = scores.token_counts >= _MIN_REPETITIVE_TOKENS
        is_repetitive |= (scores.repetitions > _MAX_REPETITION) & is_long_enough
    return is_repetitive


def are_within_bounds(values: Doubles, low: float, high: float) -> Booleans:
    """Return which values are from `low` to `high`, ends included.

    A repetitive record's value is infinity. That fails a lower bound too, so any bound drops it.
    """
    is_within = (low <= values) & (values <= high)
    if low > -np.inf:
        is_within &= values < np.inf
    return is_within

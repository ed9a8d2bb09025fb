"""The figures that a filter ranks records by. Lower is better, and NaN is one that was skipped."""

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Booleans, Doubles
from nce_lm.lm.scoring.scorer import Scores

LINE_BITS = 40  # that `junk` charges every line, so that a short one has more to prove
MOST_REPETITION = 0.4  # of a record's cost that the memory saves. Prose has about a twentieth
_FEWEST_REPEATING = 10  # tokens. A shorter line may be cheap by chance


def figures_of(by: str, scores: Scores, *against: Scores) -> Doubles:
    """Of each record alone. Against another model, perplexity gives way to the difference."""
    if by == "perplexity":
        return scores.differences(*against) if against else scores.perplexities
    bits = scores.bits - sum(x.bits for x in against) + LINE_BITS * (by == "junk")
    return bits / scores.byte_counts


def are_repetitive(scores: Scores) -> Booleans:
    """Such a record would seem the best of all, and is to be ranked last."""
    repeats = core.repeat_themselves(scores.text, scores.byte_counts).view(bool)
    if (saved := scores.repetitions) is not None:
        repeats |= (saved > MOST_REPETITION) & (scores.token_counts >= _FEWEST_REPEATING)
    return repeats


def within(values: Doubles, low: float, high: float) -> Booleans:
    """A repetitive record's value is infinite, and fails a bound on either side."""
    return (low <= values) & (values <= high) & ((values < np.inf) | (low == -np.inf))

"""The map from a model's scores to its probabilities.

If a text has exactly one label, the probabilities are softmax(scale · scores). If labels may
coincide, label k has a separate probability:

    margin[k] = scale · score[k] - competition · ln Σ exp(scale · score[j]), over its *rivals* j ≠ k
    probability[k] = sigmoid(g(margin[k])), where g is piecewise linear and rises

With g as the identity, a competition of 0 gives plain sigmoids, and one of 1 gives the softmax.
`training/calibrating.py` fits the map. The core computes the same formulas when it predicts.
"""

from typing import NamedTuple, Self

import numpy as np

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.storage.tensors import Arrays

# The floor on the rivals' sum, relative to the best label. `core/classifier/classifier.cpp` has the
# same.
_MIN_RIVALS = 1e-5
_FAR_MARGIN = 1e4  # No margin lies so far beyond the outer knots.
_MAX_LOGIT = 50  # This keeps exp from overflowing.


class Calibration(NamedTuple):
    """The parameters of the map. The defaults give the plain softmax, or plain sigmoids."""

    are_exclusive: bool  # Whether the probabilities of a text's labels sum to one.
    scale: float = 1.0  # The inverse of a temperature.

    # These three matter only if the labels are not exclusive.
    competition: float = 0.0
    knots: tuple[float, ...] = (0.0, 1.0)  # The margins at which g bends.
    knot_logits: tuple[float, ...] = (0.0, 1.0)  # g at each knot.

    shift: float = 0.0  # Added to the scaled scores. It is stored, but fitting leaves it at 0.

    # Only a scorer has this: the factor on how far its score is from the mean.
    score_slope: float = 1.0

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Return the calibration among a stored model's arrays."""
        scale, shift = arrays["calibration"].tolist()
        return cls(
            are_exclusive=bool(arrays["are_exclusive"]),
            scale=scale,
            competition=float(arrays["competition"]),
            knots=tuple(arrays["knots"].tolist()),
            knot_logits=tuple(arrays["knot_logits"].tolist()),
            shift=shift,
            score_slope=float(arrays.get("score_slope", 1)),
        )

    def as_arrays(self) -> Arrays:
        """Return the arrays that a stored model has for it."""
        return {
            "are_exclusive": np.array(self.are_exclusive, np.uint8),
            "calibration": np.array([self.scale, self.shift], np.float32),
            "competition": np.array(self.competition, np.float32),
            "knots": np.array(self.knots, np.float32),
            "score_slope": np.array(self.score_slope, np.float32),
            "knot_logits": np.array(self.knot_logits, np.float32),
        }

    def probabilities(self, scores: Floats) -> Floats:
        """Return the probabilities for [texts, labels] scores, if the texts are trusted in full."""
        scaled = np.float32(self.scale) * scores
        scaled += np.float32(self.shift)
        if self.are_exclusive:
            return softmax(scaled)
        margins = scaled - np.float32(self.competition) * log_sum_of_rivals(scaled)
        return sigmoid(self.logits(margins)).astype(np.float32)

    def logits(self, margins: Floats) -> Doubles:
        """Return g(margins). Beyond its outer knots, g goes on in a straight line."""
        knots = np.array(self.knots)
        logits = np.array(self.knot_logits)
        slopes = np.diff(logits) / np.diff(knots)
        # np.interp would level off at the outer knots, so a distant one is added at each end.
        all_knots = [knots[0] - _FAR_MARGIN, *knots, knots[-1] + _FAR_MARGIN]
        lowest_logit = logits[0] - _FAR_MARGIN * slopes[0]
        highest_logit = logits[-1] + _FAR_MARGIN * slopes[-1]
        return np.asarray(np.interp(margins, all_knots, [lowest_logit, *logits, highest_logit]))


def log_sum_of_rivals(scores: Floats) -> Floats:
    """Return, for each of the [texts, labels] scores, ln Σ exp over the others of its text."""
    peaks = scores.max(1, keepdims=True)
    terms = np.exp(scores - peaks)
    rivals = np.maximum(terms.sum(1, keepdims=True) - terms, np.float32(_MIN_RIVALS))
    result: Floats = peaks + np.log(rivals)
    return result


def softmax(scores: Floats) -> Floats:
    """Return the softmax of each row."""
    terms: Floats = np.exp(scores - scores.max(1, keepdims=True))
    terms /= terms.sum(1, keepdims=True)
    return terms


def sigmoid(logits: Doubles) -> Doubles:
    """Return 1 / (1 + exp(-logits))."""
    result: Doubles = 1 / (1 + np.exp(-logits.clip(-_MAX_LOGIT, _MAX_LOGIT)))
    return result

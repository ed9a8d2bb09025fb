"""How a *scorer*, a classifier that predicts a number, turns its labels into that number.

This is ordinal regression. The training scores are cut into up to 17 bins of about equal size. Each
label is a yes-or-no question, "does the score reach this threshold?", and has a sigmoid of its own.
The prediction is the expected score:

    score = base + Σ step[k] · P(score ≥ threshold[k])

`base` is the mean of the lowest bin, and `step[k]` is how far the mean of the bin above threshold k
lies over that of the bin below. So training depends only on the order of the scores: it needs no
tuning for their scale, and an outlier cannot upset it.
"""

from typing import NamedTuple, Self

import numpy as np

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.classifier.calibration import Calibration, sigmoid
from nce_lm.storage.tensors import Arrays

_MAX_THRESHOLDS = 16  # As many as fit in the narrowest row of the table.
_MAX_SAMPLED_SCORES = 1 << 20


class ScoreScale(NamedTuple):
    """The bins of a scorer's training scores."""

    thresholds: Doubles  # [labels]. Those that further training adds come last, whatever they are.
    steps: Doubles  # [labels]
    base: float
    mean: float
    lowest: float
    highest: float

    @classmethod
    def from_scores(cls, scores: Doubles, parent: "ScoreScale | None") -> Self:
        """Choose the bins for some training scores. Any parent keeps its thresholds."""
        lowest, highest = float(scores.min()), float(scores.max())
        sample = np.sort(scores[:: 1 + len(scores) // _MAX_SAMPLED_SCORES])
        thresholds = _choose_thresholds(np.concatenate([[lowest], sample, [highest]]))
        if parent:
            is_beyond = (thresholds <= parent.lowest) | (thresholds > parent.highest)
            thresholds = np.concatenate([parent.thresholds, thresholds[is_beyond]])
            lowest, highest = min(lowest, parent.lowest), max(highest, parent.highest)

        order = np.argsort(thresholds)
        bins = thresholds[order].searchsorted(sample, "right")
        sizes = np.bincount(bins, minlength=len(thresholds) + 1)
        totals = np.bincount(bins, sample, minlength=len(thresholds) + 1)
        lower_edges = np.append(lowest, thresholds[order])  # One stands for a bin that is empty.
        means = np.where(sizes > 0, totals / np.maximum(sizes, 1), lower_edges)
        steps = np.empty(len(thresholds))
        steps[order] = np.diff(means)
        return cls(thresholds, steps, float(means[0]), float(sample.mean()), lowest, highest)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self | None:
        """Return the scale among a stored classifier's arrays, or None if it is no scorer."""
        if "score/thresholds" not in arrays:
            return None
        base, mean, lowest, highest = arrays["score/summary"].tolist()
        thresholds, steps = arrays["score/thresholds"], arrays["score/steps"]
        if not thresholds.shape == steps.shape == arrays["biases"].shape:
            raise ValueError("its thresholds do not match its labels")
        return cls(thresholds, steps, base, mean, lowest, highest)

    def as_arrays(self) -> Arrays:
        """Return the arrays that a stored scorer has for it."""
        return {
            "score/thresholds": self.thresholds,
            "score/steps": self.steps,
            "score/summary": np.array([self.base, self.mean, self.lowest, self.highest]),
        }

    @property
    def label_names(self) -> list[str]:
        return [f">={threshold!r}" for threshold in self.thresholds.tolist()]

    def expected_scores(self, logits: Floats) -> Doubles:
        """Return the formula's score for each row of [texts, labels] logits."""
        # Unlike a matrix product, this sum does not depend on the other texts in the batch.
        gains: Doubles = (sigmoid(logits.astype(np.float64)) * self.steps).sum(1)
        return self.base + gains

    def predict(self, logits: Floats, trusts: Floats, calibration: Calibration) -> Doubles:
        """Return the scores that a user gets."""
        return self.calibrate(self.expected_scores(logits), trusts, calibration.score_slope)

    def calibrate(self, expected_scores: Doubles, trusts: Floats, slope: float) -> Doubles:
        """Stretch the scores about their mean. A text with less trust stays nearer to it."""
        deviations = slope * (expected_scores - self.mean)
        return (self.mean + trusts * deviations).clip(self.lowest, self.highest)


def _choose_thresholds(sorted_scores: Doubles) -> Doubles:
    """Return the least score of each bin but the lowest. Each of a few ratings gets its own bin."""
    distinct = np.unique(sorted_scores)
    if len(distinct) <= _MAX_THRESHOLDS + 1:
        return distinct[1:]
    thresholds = []
    start = 0
    # Equal scores share a bin, which may then be large. So each takes its part of what is left.
    for bins_left in range(_MAX_THRESHOLDS + 1, 1, -1):
        last = start + (len(sorted_scores) - start) // bins_left
        start = int(sorted_scores.searchsorted(sorted_scores[last], "right"))
        if start == len(sorted_scores):
            start = int(sorted_scores.searchsorted(sorted_scores[-1]))
        thresholds.append(sorted_scores[start])
    return np.unique(thresholds)

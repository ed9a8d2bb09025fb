"""Fits the map from a model's scores to its probabilities, on examples that it has not learnt.

`classifier/calibration.py` has the map's formulas. The scale is fitted first, as in temperature
scaling. If labels may coincide, a few competitions are then tried, each with its best logit map g.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Floats, Integers
from nce_lm.classifier.calibration import Calibration, log_sum_of_rivals, sigmoid, softmax
from nce_lm.classifier.score_scale import ScoreScale

# These matter only if labels may coincide. They were chosen on held-out questions of `cooking`, and
# on `banking77` with second labels added.
_COMPETITIONS = (0.0, 0.25, 0.5, 0.75, 1.0)  # The values that are tried.
_LOSS_TOLERANCE = 0.02  # A competition is good enough if its loss is within this of the lowest.
# These are the quantiles of the true labels' margins at which g bends, and at which it levels off.
_BEND_QUANTILES = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95)
_LEVELLING_QUANTILE = 0.98
_BEND_PENALTY = 5.0  # It weighs each squared change of slope, so that little data gives a line.
_MIN_SLOPE = 0.02  # A higher score must always give a higher probability.
_BIN_WIDTH = 0.125  # Margins are rounded to this, which makes the fit quick for many labels.
_MAX_MARGIN = 64

_SCORE_SLOPES = np.geomspace(0.1, 4, 100)  # The slopes that are tried for a scorer.
_SLOPE_PRIOR_EXAMPLES = 10  # A slope of 1 has as much weight as so many examples.

# Newton's method stops after so many steps, or at a step that is smaller than its tolerance.
_MAX_NEWTON_STEPS = 20
_RELATIVE_SCALE_TOLERANCE = 0.01
_COEFFICIENT_TOLERANCE = 1e-3
_MIN_HALVED_STEP = 1e-6


class _Candidate(NamedTuple):
    calibration: Calibration
    loss: float
    best_label_loss: float  # The log loss of only each text's likeliest label.


class _LogitMap(NamedTuple):
    knots: tuple[float, ...]
    knot_logits: tuple[float, ...]
    loss: float


def fit_calibration(
    scores: Floats, truths: Floats, are_exclusive: bool, is_one_vs_all: bool
) -> Calibration:
    """Return the calibration with the lowest log loss.

    `scores` and `truths` are [texts, labels], and `truths` has a 1 for each true label. A model
    `is_one_vs_all` if it was trained with a sigmoid for each label.
    """
    scale = 1.0
    if not is_one_vs_all:
        scale = _fit_scale(scores, targets=truths / np.maximum(truths.sum(1, keepdims=True), 1))
    if are_exclusive or not truths.any():
        return Calibration(are_exclusive, scale)

    # The many unlikely labels decide the loss, but users look at the likeliest. So among the
    # competitions with nearly the lowest loss, the one that suits the likeliest label wins.
    candidates = _try_competitions(scores, truths > 0, scale)
    max_loss = (1 + _LOSS_TOLERANCE) * min(candidate.loss for candidate in candidates)
    good_enough = [candidate for candidate in candidates if candidate.loss <= max_loss]
    return min(good_enough, key=lambda candidate: candidate.best_label_loss).calibration


def fit_score_calibration(
    scale: ScoreScale, logits: Floats, trusts: Floats, true_scores: Doubles
) -> Calibration:
    """Return the calibration that gives a scorer the lowest mean absolute error.

    Training stops early, which leaves the scores too near the mean. So the slope is usually over 1.
    """
    expected_scores = scale.expected_scores(logits)
    errors = [
        np.abs(scale.calibrate(expected_scores, trusts, slope) - true_scores).mean()
        for slope in _SCORE_SLOPES
    ]
    best_slope = _SCORE_SLOPES[np.argmin(errors)]
    weight = len(true_scores) / (len(true_scores) + _SLOPE_PRIOR_EXAMPLES)
    return Calibration(are_exclusive=False, score_slope=float(best_slope**weight))


def _fit_scale(scores: Floats, targets: Floats) -> float:
    """Return the factor on the scores whose softmax fits the targets best, by Newton's method.

    It minimises the cross-entropy plus (scale - 1)² / 2. That weak prior keeps a few examples, all
    right, from making the model certain. For each text, the cross-entropy's slope is the expected
    score less the target's score, and its curvature is the variance of the score.
    """
    scores = scores - scores.max(1, keepdims=True)
    total_target_score = np.vdot(scores, targets)
    scale = 1.0
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = softmax(np.float32(scale) * scores)
        expected_scores = np.vecdot(probabilities, scores)
        slope = expected_scores.sum() - total_target_score + (scale - 1)
        total_variance = np.vdot(probabilities * scores, scores) - expected_scores @ expected_scores
        step = float(slope / (total_variance + 1))
        if abs(step) < _RELATIVE_SCALE_TOLERANCE * scale:
            break
        scale = min(max(scale - step, scale / 2), 2 * scale)
    return scale


def _try_competitions(scores: Floats, is_true: Booleans, scale: float) -> list[_Candidate]:
    """Return, for each of the _COMPETITIONS, the best calibration that has it."""
    scaled = np.float32(scale) * scores
    log_rivals = log_sum_of_rivals(scaled)
    best_labels = (np.arange(len(scores)), scores.argmax(1))  # An index into [texts, labels].
    candidates = []
    for competition in _COMPETITIONS:
        margins = scaled - np.float32(competition) * log_rivals
        logit_map = _fit_logit_map(margins.ravel(), is_true.ravel())
        calibration = Calibration(
            are_exclusive=False,
            scale=scale,
            competition=competition,
            knots=logit_map.knots,
            knot_logits=logit_map.knot_logits,
        )
        logits = calibration.logits(margins[best_labels])
        best_label_loss = np.logaddexp(0, np.where(is_true[best_labels], -logits, logits)).sum()
        candidates.append(_Candidate(calibration, logit_map.loss, float(best_label_loss)))
    return candidates


def _fit_logit_map(margins: Floats, is_true: Booleans) -> _LogitMap:
    """Fit a rising, piecewise linear map from margins to logits. Both arrays are flat."""
    bins = np.rint((margins.clip(-_MAX_MARGIN, _MAX_MARGIN) + _MAX_MARGIN) / _BIN_WIDTH)
    bins = bins.astype(np.int32)
    num_in_bin = np.bincount(bins)
    num_true_in_bin = np.bincount(bins[is_true], minlength=len(num_in_bin))
    bin_margins = np.arange(len(num_in_bin)) * _BIN_WIDTH - _MAX_MARGIN
    true_margins = bin_margins[bins[is_true]]
    bends = np.unique(np.quantile(true_margins, _BEND_QUANTILES, method="lower"))

    regression = _LogisticRegression(
        inputs=_hinge_basis(bin_margins, bends),
        num_cases=num_in_bin,
        num_positive=num_true_in_bin,
        prior_mean=np.array([0, 1, *np.zeros(len(bends))]),  # This is the identity map.
        penalties=np.array([1, 1, *np.full(len(bends), _BEND_PENALTY)]),
    )
    coefficients = regression.solve()

    # Hardly any example shows what the highest margins are worth, so the map levels off there.
    highest = max(np.quantile(true_margins, _LEVELLING_QUANTILE), bends[-1] + 1)
    knots = np.array([bends[0] - 1, *bends, highest, highest + 1])
    fitted_logits = _hinge_basis(np.minimum(knots, highest), bends) @ coefficients
    rises = np.maximum(np.diff(fitted_logits), _MIN_SLOPE * np.diff(knots))
    knot_logits = fitted_logits[0] + np.cumsum([0, *rises])
    loss = regression.loss(coefficients)
    return _LogitMap(tuple(knots.tolist()), tuple(knot_logits.tolist()), loss)


def _hinge_basis(margins: Doubles, bends: Doubles) -> Doubles:
    """Return the columns 1, margin, and max(margin - bend, 0) for each bend.

    So their coefficients are an intercept, a slope, and a change of slope at each bend.
    """
    hinges = np.maximum(margins[:, None] - bends, 0)
    return np.column_stack([np.ones(len(margins)), margins, hinges])


class _LogisticRegression(NamedTuple):
    """A logistic regression on binned cases, with a Gaussian prior on each coefficient."""

    inputs: Doubles  # [bins, coefficients]
    num_cases: Integers  # [bins]
    num_positive: Integers  # [bins]
    prior_mean: Doubles  # [coefficients]
    penalties: Doubles  # [coefficients]: the prior's inverse variances

    def loss(self, coefficients: Doubles) -> float:
        """Return the summed log loss, plus the prior's penalty."""
        logits = self.inputs @ coefficients
        log_loss = self.num_cases @ np.logaddexp(0, logits) - self.num_positive @ logits
        penalty = self.penalties @ np.square(coefficients - self.prior_mean) / 2
        return float(log_loss + penalty)

    def solve(self) -> Doubles:
        """Return the coefficients with the lowest loss. A step that raises it is halved."""
        coefficients = self.prior_mean
        for _ in range(_MAX_NEWTON_STEPS):
            step = self._newton_step(coefficients)
            loss = self.loss(coefficients)
            while self.loss(coefficients - step) > loss and abs(step).max() > _MIN_HALVED_STEP:
                step /= 2
            coefficients = coefficients - step
            if abs(step).max() < _COEFFICIENT_TOLERANCE:
                break
        return coefficients

    def _newton_step(self, coefficients: Doubles) -> Doubles:
        probabilities = sigmoid(self.inputs @ coefficients)
        gradient = self.inputs.T @ (self.num_cases * probabilities - self.num_positive)
        gradient += self.penalties * (coefficients - self.prior_mean)
        variances = self.num_cases * probabilities * (1 - probabilities)
        hessian = (self.inputs.T * variances) @ self.inputs + np.diag(self.penalties)
        return np.asarray(np.linalg.solve(hessian, gradient), np.float64)

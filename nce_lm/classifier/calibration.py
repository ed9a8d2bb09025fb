"""Fits the map from a model's scores to its probabilities, on examples that it has not learnt.

`docs/mathematics.md` has the formulas. The core computes the same ones when it predicts.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Doubles, Floats
from nce_lm.storage.tensors import Arrays

_NEWTON_STEPS = 20

# For separate probabilities. These were chosen on held-out questions of `cooking`, and on
# `banking77` with second labels added.
_COMPETITIONS = 0.0, 0.25, 0.5, 0.75, 1.0  # the values that are tried
_LOSS_TOLERANCE = 0.02
_KNOT_QUANTILES = 0.05, 0.2, 0.4, 0.6, 0.8, 0.95  # of the margins of the true labels
_LEVELLING_QUANTILE = 0.98
_BEND_PENALTY = 5.0  # on the square of each change of slope, so that little data gives a line
_MIN_SLOPE = 0.02  # so that a higher score always gives a higher probability
_BIN_WIDTH = 0.125  # Margins are rounded to this, which makes the fit quick for many labels.
_MAX_MARGIN = 64
_MIN_RIVALS = 1e-5  # as in `core/classifier.cpp`


class Calibration(NamedTuple):
    """How scores become probabilities. All but the scale is only for labels that may coincide."""

    are_exclusive: bool
    scale: float = 1.0  # the inverse of a temperature
    # A label's margin is its score less this share of ln Σ exp of its rivals, the other labels.
    competition: float = 0.0
    # The piecewise linear map from margins to logits goes through these points.
    knots: tuple[float, ...] = (0.0, 1.0)
    knot_logits: tuple[float, ...] = (0.0, 1.0)

    def as_weights(self) -> Arrays:
        """Return the arrays that a stored model has for it."""
        return {
            "are_exclusive": np.array(self.are_exclusive, np.uint8),
            "calibration": np.array([self.scale, 0], np.float32),
            "competition": np.array(self.competition, np.float32),
            "knots": np.array(self.knots, np.float32),
            "knot_logits": np.array(self.knot_logits, np.float32),
        }

    def probabilities(self, scores: Floats) -> Floats:
        """Return the probabilities for scores of shape [texts, labels], if they are trusted."""
        scaled = np.float32(self.scale) * scores
        if self.are_exclusive:
            return _softmax(scaled)
        margins = scaled - np.float32(self.competition) * _log_rivals(scaled)
        return _sigmoid(self.logits(margins)).astype(np.float32)

    def logits(self, margins: Floats) -> Doubles:
        """Return the piecewise linear map's values. It goes on straight beyond its outer knots."""
        knots = np.array(self.knots)
        logits = np.array(self.knot_logits)
        slopes = np.diff(logits) / np.diff(knots)
        far = 1e4
        all_knots = [knots[0] - far, *knots, knots[-1] + far]
        all_logits = [logits[0] - far * slopes[0], *logits, logits[-1] + far * slopes[-1]]
        return np.asarray(np.interp(margins, all_knots, all_logits))


def unfitted_calibration(are_exclusive: bool, is_one_vs_all: bool) -> Calibration:
    """Return the calibration that gives the probabilities which the model was trained with."""
    if are_exclusive or is_one_vs_all:
        return Calibration(are_exclusive)
    return Calibration(are_exclusive, competition=1.0)


def fit_calibration(
    scores: Floats, truths: Floats, are_exclusive: bool, is_one_vs_all: bool
) -> Calibration:
    """Return the calibration with the lowest log loss.

    `scores` and `truths` are [texts, labels], and `truths` has a 1 for each true label. A model
    `is_one_vs_all` if it was trained with a sigmoid for each label.
    """
    scale = 1.0
    if not is_one_vs_all:
        scale = _fit_scale(scores, truths / truths.sum(1, keepdims=True))
    if are_exclusive:
        return Calibration(are_exclusive, scale)

    scaled = np.float32(scale) * scores
    log_rivals = _log_rivals(scaled)
    is_true = truths > 0
    best_places = np.arange(len(scores)), scores.argmax(1)
    candidates = []
    for competition in _COMPETITIONS:
        margins = scaled - np.float32(competition) * log_rivals
        loss, knots, knot_logits = _fit_logits(margins.ravel(), is_true.ravel())
        calibration = Calibration(False, scale, competition, tuple(knots), tuple(knot_logits))
        best_logits = calibration.logits(margins[best_places])
        best_loss = np.logaddexp(0, np.where(is_true[best_places], -best_logits, best_logits)).sum()
        candidates.append(_Candidate(calibration, loss, float(best_loss)))

    # The many unlikely labels decide the loss, but users look at the likeliest.
    max_loss = (1 + _LOSS_TOLERANCE) * min(candidate.loss for candidate in candidates)
    good_enough = [candidate for candidate in candidates if candidate.loss <= max_loss]
    return min(good_enough, key=lambda candidate: candidate.best_label_loss).calibration


class _Candidate(NamedTuple):
    calibration: Calibration
    loss: float
    best_label_loss: float  # the same, of only each text's likeliest label


def _fit_scale(scores: Floats, targets: Floats) -> float:
    """Return the factor on the scores whose softmax fits the targets best, by Newton's method.

    A weak prior draws it towards 1, so that a few examples, all right, do not make it certain.
    """
    scores = scores - scores.max(1, keepdims=True)
    target_total = np.vdot(scores, targets)
    scale = 1.0
    for _ in range(_NEWTON_STEPS):
        probabilities = _softmax(np.float32(scale) * scores)
        means = np.vecdot(probabilities, scores)
        slope = means.sum() - target_total + (scale - 1)
        curvature = np.vdot(probabilities * scores, scores) - means @ means + 1
        step = float(slope / curvature)
        if abs(step) < 0.01 * scale:
            break
        scale = min(max(scale - step, scale / 2), 2 * scale)
    return scale


def _fit_logits(margins: Floats, is_true: Booleans) -> tuple[float, list[float], list[float]]:
    """Fit a rising, piecewise linear map from margins to logits, by logistic regression.

    Return its loss, its knots, and the logit at each knot.
    """
    bins = np.rint((margins.clip(-_MAX_MARGIN, _MAX_MARGIN) + _MAX_MARGIN) / _BIN_WIDTH)
    bins = bins.astype(np.int32)
    totals = np.bincount(bins)
    positives = np.bincount(bins[is_true], minlength=len(totals))
    centres = np.arange(len(totals)) * _BIN_WIDTH - _MAX_MARGIN
    bends = np.unique(np.quantile(centres[bins[is_true]], _KNOT_QUANTILES, method="lower"))

    def design(points: Doubles) -> Doubles:
        """The coefficients are an intercept, a slope, and a change of slope at each bend."""
        hinges = np.maximum(points[:, None] - bends, 0)
        return np.column_stack([np.ones(len(points)), points, hinges])

    inputs = design(centres)
    prior_mean = np.array([0, 1, *np.zeros(len(bends))])
    penalties = np.array([1, 1, *np.full(len(bends), _BEND_PENALTY)])

    def loss_of(coefficients: Doubles) -> float:
        logits = inputs @ coefficients
        penalty = penalties @ np.square(coefficients - prior_mean) / 2
        return float(totals @ np.logaddexp(0, logits) - positives @ logits + penalty)

    coefficients = prior_mean
    for _ in range(_NEWTON_STEPS):
        probabilities = _sigmoid(inputs @ coefficients)
        gradient = inputs.T @ (totals * probabilities - positives)
        gradient += penalties * (coefficients - prior_mean)
        hessian = inputs.T * (totals * probabilities * (1 - probabilities)) @ inputs
        step = np.linalg.solve(hessian + np.diag(penalties), gradient)
        loss = loss_of(coefficients)
        while loss_of(coefficients - step) > loss and abs(step).max() > 1e-6:
            step /= 2
        coefficients = coefficients - step
        if abs(step).max() < 1e-3:
            break

    # Hardly any example shows what the highest margins are worth, so the map levels off there.
    highest = max(np.quantile(centres[bins[is_true]], _LEVELLING_QUANTILE), bends[-1] + 1)
    knots = np.array([bends[0] - 1, *bends, highest, highest + 1])
    fitted = design(np.minimum(knots, highest)) @ coefficients
    rises = np.maximum(np.diff(fitted), _MIN_SLOPE * np.diff(knots))
    knot_logits = fitted[0] + np.cumsum([0, *rises])
    return loss_of(coefficients), knots.tolist(), knot_logits.tolist()


def _log_rivals(scores: Floats) -> Floats:
    """Return, for each score, ln Σ exp over the other scores of its row."""
    peaks = scores.max(1, keepdims=True)
    terms = np.exp(scores - peaks)
    rivals = np.maximum(terms.sum(1, keepdims=True) - terms, np.float32(_MIN_RIVALS))
    result: Floats = peaks + np.log(rivals)
    return result


def _softmax(scores: Floats) -> Floats:
    terms: Floats = np.exp(scores - scores.max(1, keepdims=True))
    terms /= terms.sum(1, keepdims=True)
    return terms


def _sigmoid(logits: Doubles) -> Doubles:
    result: Doubles = 1 / (1 + np.exp(-logits.clip(-50, 50)))
    return result

"""Measures and calibrates a model on the examples that were held out of it."""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Floats
from nce_lm.classifier.calibration import Calibration
from nce_lm.classifier.coverage import TypicalTexts
from nce_lm.classifier.example import Example
from nce_lm.classifier.features import pack_texts
from nce_lm.classifier.meter import Figures, Meter, Predictions, score_figures
from nce_lm.classifier.pruning import drop_rare_rows
from nce_lm.classifier.training.calibrating import fit_calibration, fit_score_calibration
from nce_lm.classifier.training.samples import ENOUGH_HELD_OUT, Sample
from nce_lm.classifier.weights import Weights
from nce_lm.config.schema import Config

_MAX_SCORES = 1 << 22  # With many labels, only some of the held-out examples are used.
_MIN_PROBABILITY = 1e-7  # This keeps every loss finite.
# These are added to a trial's errors, so that its cost is not zero, and does not swing with each
# error when there are few.
_PSEUDO_ERRORS = 10


class Fold(NamedTuple):
    """A model, and the examples that were held out of it."""

    weights: Weights
    held_out: Sample


class Trial(NamedTuple):
    """How well one plan did. It has a single fold, unless it was cross-validated."""

    plan: Config
    folds: list[Fold]
    calibration: Calibration
    loss: float  # The mean log loss or, for a scorer, the mean squared error.
    figures: Figures

    @property
    def cost(self) -> float:
        """What tuning lowers: the loss, which is steady, times the error rate, which users see.

        For a scorer, the error rate is 1 less Spearman's correlation.
        """
        figures = self.figures
        quality = figures.get("precision_at_1") or figures.get("spearman") or 0
        error_rate = 1 - quality + _PSEUDO_ERRORS / figures["examples"]
        return self.loss * float(error_rate)

    def figures_if_exported(self, typical: TypicalTexts) -> Figures:
        """Return the figures that its models would have after an export with no options."""
        folds = [Fold(drop_rare_rows(fold.weights, typical), fold.held_out) for fold in self.folds]
        return _measure(self.plan, folds, score_held_out(folds), self.calibration).figures


def calibrate_and_measure(plan: Config, folds: list[Fold]) -> Trial:
    """Fit one calibration to all the folds, and measure them with it."""
    held_out = score_held_out(folds)
    weights = folds[0].weights
    if scale := weights.scale:
        calibration = fit_score_calibration(
            scale, held_out.scores, held_out.trusts, held_out.true_scores
        )
    else:
        are_exclusive = weights.calibration.are_exclusive
        calibration = fit_calibration(
            held_out.scores, held_out.truths, are_exclusive, weights.is_one_vs_all
        )
    return _measure(plan, folds, held_out, calibration)


def measure_as_calibrated(plan: Config, fold: Fold) -> Trial:
    """Measure a model with the calibration that it already has."""
    return _measure(plan, [fold], score_held_out([fold]), fold.weights.calibration)


def _measure(
    plan: Config, folds: list[Fold], held_out: "HeldOutScores", calibration: Calibration
) -> Trial:
    if scale := folds[0].weights.scale:
        predicted = scale.predict(held_out.scores, held_out.trusts, calibration)
        errors = (predicted - held_out.true_scores) / (scale.highest - scale.lowest)
        figures = score_figures(predicted, held_out.true_scores)
        return Trial(plan, folds, calibration, float(np.mean(np.square(errors))), figures)
    probabilities = held_out.probabilities(calibration)
    loss = held_out.log_loss(probabilities, folds[0].weights.calibration.are_exclusive)
    return Trial(plan, folds, calibration, loss, held_out.figures(probabilities))


class HeldOutScores(NamedTuple):
    """What models say of their held-out examples, before any calibration."""

    label_names: list[str]
    examples: list[Example]
    truths: Floats  # [examples, labels], with a 1 for each true label
    scores: Floats  # [examples, labels]
    trusts: Floats  # [examples]: how far each text's coverage lets it be trusted, from 0 to 1

    @property
    def true_scores(self) -> Doubles:
        """For a scorer, each example's rating."""
        return np.array([example.score for example in self.examples])

    def probabilities(self, calibration: Calibration) -> Floats:
        """Return the [examples, labels] probabilities that the core would give."""
        trusts = self.trusts[:, None]
        probabilities = trusts * calibration.probabilities(self.scores)
        probabilities += (1 - trusts) / max(len(self.label_names), 2)
        return probabilities

    def figures(self, probabilities: Floats) -> Figures:
        best_labels = self.scores.argmax(1)
        best_probabilities = probabilities[np.arange(len(best_labels)), best_labels]
        meter = Meter(self.label_names)
        meter.add(Predictions(self.examples, best_labels.astype(np.int32), best_probabilities))
        return meter.figures()

    def log_loss(self, probabilities: Floats, are_exclusive: bool) -> float:
        """Return the mean over the examples of the cross-entropy, in nats."""
        probabilities = probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        if are_exclusive:
            targets = self.truths / np.maximum(self.truths.sum(1, keepdims=True), 1)
            total = -np.vdot(targets, np.log(probabilities))
        else:
            total = -np.log(np.where(self.truths > 0, probabilities, 1 - probabilities)).sum()
        return float(total) / len(self.examples)


def score_held_out(folds: list[Fold]) -> HeldOutScores:
    """Return what each fold's model says of its own held-out examples."""
    label_names = folds[0].held_out.examples.label_names
    max_examples = max(_MAX_SCORES // len(label_names), ENOUGH_HELD_OUT)
    examples = []
    scores = []
    trusts = []
    for weights, held_out in folds:
        fold_examples = [
            held_out.examples[index] for index in held_out.first_shuffled(max_examples)
        ]
        texts = pack_texts([example.text for example in fold_examples])
        fold_scores, fold_trusts = weights.uncalibrated_scores(texts)
        examples += fold_examples
        scores.append(fold_scores)
        trusts.append(fold_trusts)
    truths = _truth_matrix(examples, label_names)
    return HeldOutScores(label_names, examples, truths, np.vstack(scores), np.concatenate(trusts))


def _truth_matrix(examples: list[Example], label_names: list[str]) -> Floats:
    ids_by_name = {name: index for index, name in enumerate(label_names)}
    truths = np.zeros((len(examples), len(label_names)), np.float32)
    for row, example in zip(truths, examples, strict=True):
        row[[ids_by_name[name] for name in example.labels]] = 1
    return truths

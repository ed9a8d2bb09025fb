"""Measures and calibrates a model on the examples that were held out of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Floats
from nce_lm.classifier.calibration import Calibration, fit_calibration
from nce_lm.classifier.evaluation import Answers, Meter
from nce_lm.classifier.examples import Sample
from nce_lm.classifier.model import core_of, texts_of
from nce_lm.classifier.reading import Example
from nce_lm.config.schema import Config
from nce_lm.storage.tensors import Arrays

ENOUGH_HELD_OUT = 200  # examples

_MAX_SCORES = 1 << 22  # With many labels, only some of the held-out examples are used.
_SMALLEST_PROBABILITY = 1e-7  # so that no loss is infinite


class Fold(NamedTuple):
    """A model, and the examples that were held out of it."""

    weights: Arrays
    held_out: Sample


class Trial(NamedTuple):
    """How well the models of one plan did."""

    plan: Config
    folds: list[Fold]
    calibration: Calibration
    loss: float  # the mean log loss
    figures: dict[str, Any]  # as `classifier eval` prints them

    @property
    def cost(self) -> float:
        """What tuning lowers. The loss is the steadier, and the errors are what users see."""
        error_rate = 1 - self.figures["precision_at_1"] + 10 / self.figures["examples"]
        return self.loss * float(error_rate)

    def figures_after(self, change: Callable[[Arrays], Arrays]) -> dict[str, Any]:
        """Return the figures that the models have after that change to their weights."""
        folds = [Fold(change(weights), held_out) for weights, held_out in self.folds]
        return _HeldOutScores.of(self.plan, folds).measured(self.calibration)[1]


def calibrated(plan: Config, folds: list[Fold]) -> Trial:
    """Fit one calibration to all the folds, and measure them with it."""
    held_out = _HeldOutScores.of(plan, folds)
    weights = folds[0].weights
    calibration = fit_calibration(
        held_out.scores,
        held_out.truths,
        are_exclusive=bool(weights["are_exclusive"]),
        is_one_vs_all=bool(weights["is_one_vs_all"]),
    )
    return Trial(plan, folds, calibration, *held_out.measured(calibration))


class _HeldOutScores(NamedTuple):
    """What models say of their held-out examples, before any calibration."""

    names: list[str]
    examples: list[Example]
    truths: Floats  # [examples, labels], with a 1 for each true label
    scores: Floats  # [examples, labels]
    trusts: Floats

    @classmethod
    def of(cls, plan: Config, folds: list[Fold]) -> "_HeldOutScores":
        names = folds[0].held_out.examples.names
        max_examples = max(_MAX_SCORES // len(names), ENOUGH_HELD_OUT)
        examples = []
        scores = []
        trusts = []
        for weights, held_out in folds:
            chosen = np.concatenate(list(held_out.blocks()))[:max_examples]
            fold_examples = [held_out.examples[index] for index in chosen.tolist()]
            uncalibrated = weights | {"calibration": np.array([1, 0], np.float32)}
            predictor = core.Predictor(core_of(uncalibrated, plan.classifier))
            fold_scores, fold_trusts = predictor.scores(texts_of([x.text for x in fold_examples]))
            examples += fold_examples
            scores.append(fold_scores.reshape(-1, len(names)))
            trusts.append(fold_trusts)

        numbers = {name: number for number, name in enumerate(names)}
        truths = np.zeros((len(examples), len(names)), np.float32)
        for row, example in zip(truths, examples, strict=True):
            row[[numbers[name] for name in example.labels]] = 1
        return cls(names, examples, truths, np.vstack(scores), np.concatenate(trusts))

    def measured(self, calibration: Calibration) -> tuple[float, dict[str, Any]]:
        """Return the mean log loss and the figures, with that calibration."""
        trusts = self.trusts[:, None]
        probabilities = trusts * calibration.probabilities(self.scores)
        probabilities += (1 - trusts) / len(self.names)

        best = self.scores.argmax(1)
        best_probabilities = probabilities[np.arange(len(best)), best]
        meter = Meter(self.names)
        meter.add(Answers(self.examples, best.astype(np.int32), best_probabilities))

        probabilities = probabilities.clip(_SMALLEST_PROBABILITY, 1 - _SMALLEST_PROBABILITY)
        if calibration.are_exclusive:
            targets = self.truths / self.truths.sum(1, keepdims=True)
            loss = -np.vdot(targets, np.log(probabilities))
        else:
            loss = -np.log(np.where(self.truths > 0, probabilities, 1 - probabilities)).sum()
        return float(loss) / len(self.examples), meter.figures()

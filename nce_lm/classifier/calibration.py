"""Fits a model's probabilities to examples that it has not learnt."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.arrays import Floats
from nce_lm.classifier.evaluation import figures_of
from nce_lm.classifier.fitting import Sample
from nce_lm.classifier.model import core_of, texts_of
from nce_lm.config.schema import Config
from nce_lm.storage.tensors import Arrays

ENOUGH = 200  # examples

_MOST_SCORES = 1 << 22


class Trial(NamedTuple):
    plan: Config
    calibration: Floats  # the scale and the shift of the scores
    loss: float
    figures: dict[str, Any]

    @property
    def cost(self) -> float:
        """The loss is the steadier, and the errors are what users see."""
        return self.loss * float(1 - self.figures["precision_at_1"] + 10 / self.figures["examples"])


def calibrated(plan: Config, folds: Iterable[tuple[Arrays, Sample]]) -> Trial:
    """Each fold has a model, and the examples that were held out of it."""
    some, parts = [], []
    for weights, held_out in folds:
        names, is_exclusive = held_out.examples.names, weights["are_exclusive"]
        chosen = np.concatenate([*held_out.blocks()])[: max(_MOST_SCORES // len(names), ENOUGH)]
        some += (own := [held_out.examples[x] for x in chosen.tolist()])
        predictor = core.Predictor(core_of(weights, plan.classifier))
        hidden = predictor.hidden(texts_of([x.text for x in own])).reshape(len(own), -1)
        parts.append(hidden @ weights["vectors"].T + weights["biases"])
    numbers, truths = {x: n for n, x in enumerate(names)}, np.zeros_like(scores := np.vstack(parts))
    for row, (_, labels) in zip(truths, some, strict=True):
        row[[numbers[x] for x in labels]] = 1 / (len(labels) if is_exclusive else 1)
    calibration, loss, chances = (_temperature if is_exclusive else _platt)(scores, truths)
    figures = figures_of(names, [(some, chances.argmax(1).astype(np.int32), chances.max(1))])
    return Trial(plan, np.array(calibration, np.float32), loss / len(some), figures)


def _temperature(scores: Floats, truths: Floats) -> tuple[list[float], float, Floats]:
    """By Newton's method. A weak prior keeps a few examples, all right, from making it certain."""
    scores, scale = scores - scores.max(1, keepdims=True), 1.0
    for _ in range(10):
        chances = np.exp(scale * scores)
        chances /= (totals := chances.sum(1, keepdims=True))
        loss, means = (
            np.log(totals).sum() - scale * np.vdot(scores, truths),
            np.vecdot(chances, scores),
        )
        slope = means.sum() - np.vdot(scores, truths) + scale - 1
        step = float(slope / (np.vdot(chances * scores, scores) - means @ means + 1))
        if abs(step) < 0.01 * scale:
            break
        scale = min(max(scale - step, scale / 2), 2 * scale)
    return [scale, 0], float(loss), chances


def _platt(scores: Floats, truths: Floats) -> tuple[list[float], float, Floats]:
    """The same for separate probabilities, which need a shift too."""
    inputs, values = (
        np.stack([scores.ravel(), np.ones(scores.size, np.float32)]),
        np.array([1, 0], np.float32),
    )
    for _ in range(10):
        chances = 1 / (1 + np.exp(-(logits := (values @ inputs).clip(-30, 30))))
        slopes = inputs @ (chances - truths.ravel()) + values - [1, 0]
        step = np.linalg.solve(inputs * (chances * (1 - chances)) @ inputs.T + np.eye(2), slopes)
        if abs(step).max() < 0.01:
            break
        values -= step / max(1, 3 * abs(step[0]) / values[0])
    loss = np.log1p(np.exp(logits)).sum() - np.vdot(logits, truths)
    return values.tolist(), float(loss), chances.reshape(scores.shape)

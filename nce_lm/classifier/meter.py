"""Computes a classifier's figures from its predictions, for evaluation and for training alike."""

from collections import Counter
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Array, Booleans, Doubles, Ids
from nce_lm.base.correlation import spearman
from nce_lm.classifier.example import Example

Figures = dict[str, Any]  # The keys are those that `classifier eval --json` prints.

_CALIBRATION_BINS = 15  # The expected calibration error is over so many bins of equal width.
_MAX_CONFUSIONS = 10  # Only the commonest are reported.


class Predictions(NamedTuple):
    """Examples, each with the id of its likeliest label and that label's probability.

    For a scorer, the ids are 0, and the scores stand in place of the probabilities.
    """

    examples: list[Example]
    label_ids: Ids
    probabilities: Array

    def select(self, is_chosen: Booleans) -> "Predictions":
        """Return the predictions for only those examples."""
        examples = list(compress(self.examples, is_chosen))
        return Predictions(examples, self.label_ids[is_chosen], self.probabilities[is_chosen])


class Meter:
    """Adds up predictions. One is correct if its label is any of the example's true labels.

    An example with none of the labels counts only towards the calibration error.
    """

    def __init__(self, label_names: list[str]) -> None:
        """`label_names` are the model's labels. The examples may have others too."""
        self._label_names = label_names
        self.num_examples = 0
        self._true_counts = Counter[str]()
        self._predicted_counts = Counter[str]()
        self._correct_counts = Counter[str]()
        self._confusions = Counter[tuple[str, str]]()  # The keys are (true, predicted).
        # For each bin of probabilities: their sum, less the number of correct predictions.
        self._overconfidence = np.zeros(_CALIBRATION_BINS)

    def add(self, predictions: Predictions) -> None:
        """Count a batch of predictions."""
        predicted_labels = [self._label_names[index] for index in predictions.label_ids.tolist()]
        true_labels = []
        is_correct = []
        for example, predicted in zip(predictions.examples, predicted_labels, strict=True):
            true_labels += example.labels
            is_correct.append(predicted in example.labels)
            if not is_correct[-1]:
                for label in example.labels:
                    self._confusions[label, predicted] += 1
        self._true_counts.update(true_labels)
        has_labels = (example.labels for example in predictions.examples)
        self._predicted_counts.update(compress(predicted_labels, has_labels))
        self.num_examples += len(predicted_labels)
        self._correct_counts.update(compress(predicted_labels, is_correct))

        bins = (predictions.probabilities * _CALIBRATION_BINS).astype(int)
        bins = bins.clip(max=_CALIBRATION_BINS - 1)
        excesses = predictions.probabilities - np.array(is_correct, bool)
        self._overconfidence += np.bincount(bins, weights=excesses, minlength=_CALIBRATION_BINS)

    def figures(self) -> Figures:
        """Return the figures. With no examples, the rates are None."""
        confusions = [
            {"label": label, "predicted": predicted, "examples": count}
            for (label, predicted), count in self._confusions.most_common(_MAX_CONFUSIONS)
        ]
        figures: Figures = {
            "examples": self.num_examples,
            "precision_at_1": None,
            "recall_at_1": None,
            "macro_f1": None,
            "calibration_error": None,
            "confusions": confusions,
            "unknown_labels": sorted(self._true_counts.keys() - set(self._label_names)),
        }
        if self._true_counts:
            num_correct = self._correct_counts.total()
            figures["precision_at_1"] = num_correct / self._predicted_counts.total()
            figures["recall_at_1"] = num_correct / self._true_counts.total()
            figures["macro_f1"] = self._macro_f1()
            total_miscalibration = abs(self._overconfidence).sum()
            figures["calibration_error"] = float(total_miscalibration / self.num_examples)
        return figures

    def _macro_f1(self) -> float:
        """Return the mean of 2 · correct / (true + predicted), over the labels that came up."""
        totals = self._true_counts + self._predicted_counts
        f1_scores = [2 * self._correct_counts[label] / total for label, total in totals.items()]
        return sum(f1_scores) / len(f1_scores)


class ScoreMeter:
    """Adds up a scorer's predictions. Ranking them needs them all, at 16 bytes each."""

    def __init__(self) -> None:
        self.num_examples = 0
        self._predicted: list[Array] = [np.zeros(0)]
        self._true: list[Array] = [np.zeros(0)]

    def add(self, predictions: Predictions) -> None:
        self.num_examples += len(predictions.examples)
        self._predicted.append(predictions.probabilities)
        self._true.append(np.array([example.score for example in predictions.examples]))

    def figures(self) -> Figures:
        return score_figures(np.concatenate(self._predicted), np.concatenate(self._true))


def score_figures(predicted: Doubles, true: Doubles) -> Figures:
    """Return a scorer's figures. One that is not defined, as with no examples, is None."""
    has_examples = len(true) > 0
    return {
        "examples": len(true),
        "spearman": spearman(predicted, true),
        "mean_absolute_error": float(np.abs(predicted - true).mean()) if has_examples else None,
    }

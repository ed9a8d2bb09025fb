"""Computes a classifier's figures from its predictions, for evaluation and for training alike."""

from collections import Counter
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from nce_lm.base.arrays import Booleans, Floats, Ids
from nce_lm.classifier.reading import Example

Figures = dict[str, Any]  # The keys are those that `classifier eval --json` prints.

_CALIBRATION_BINS = 15  # The expected calibration error is over so many bins of equal width.
_MAX_CONFUSIONS = 10  # Only the commonest are reported.


class Predictions(NamedTuple):
    """Examples, each with the id of its likeliest label and that label's probability."""

    examples: list[Example]
    label_ids: Ids
    probabilities: Floats

    def select(self, is_chosen: Booleans) -> "Predictions":
        """Return the predictions for only those examples."""
        examples = list(compress(self.examples, is_chosen))
        return Predictions(examples, self.label_ids[is_chosen], self.probabilities[is_chosen])


class Meter:
    """Adds up predictions. One is correct if its label is any of the example's true labels."""

    def __init__(self, label_names: list[str]) -> None:
        """`label_names` are the model's labels. The examples may have others too."""
        self._label_names = label_names
        self._true_counts = Counter[str]()
        self._predicted_counts = Counter[str]()
        self._correct_counts = Counter[str]()
        self._confusions = Counter[tuple[str, str]]()  # The keys are (true, predicted).
        # For each bin of probabilities: their sum, less the number of correct predictions.
        self._overconfidence = np.zeros(_CALIBRATION_BINS)

    @property
    def num_examples(self) -> int:
        """How many predictions have been added."""
        return self._predicted_counts.total()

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
        self._predicted_counts.update(predicted_labels)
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
        if self.num_examples > 0:
            num_correct = self._correct_counts.total()
            figures["precision_at_1"] = num_correct / self.num_examples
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

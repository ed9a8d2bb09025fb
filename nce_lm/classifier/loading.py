"""Loads a classifier from a run folder, an exported file, or one of fastText's files."""

import json
from pathlib import Path

from nce_lm.classifier.fasttext import load_if_fasttext
from nce_lm.classifier.model import ClassifierModel
from nce_lm.classifier.weights import read_weights
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.storage.finding import find_stored
from nce_lm.storage.layout import FEATURES, LABELS
from nce_lm.storage.stored_model import StoredModel


def find_classifier(path: Path | None) -> ClassifierModel:
    """Load the classifier at a path or, with no path, the one that finished training last."""
    if path is not None and (model := load_if_fasttext(path)):
        return model
    return load_stored(find_stored(path, CLASSIFIER))


def load_if_classifier(path: Path | None) -> ClassifierModel | None:
    """Load the classifier at a path. Return None for another kind of model, or for no path."""
    if path is None:
        return None
    if model := load_if_fasttext(path):
        return model
    stored = find_stored(path)
    return load_stored(stored) if stored.kind is CLASSIFIER else None


def load_stored(stored: StoredModel) -> ClassifierModel:
    """Load the classifier in a run folder or an exported file."""
    with stored.reading(LABELS):
        labels = [str(name) for name in json.loads(stored.read_text(LABELS))]
    weights = read_weights(stored)
    with stored.reading(FEATURES):
        if len(weights.biases) != len(labels):
            raise ValueError(f"it does not match {LABELS}")
        core_model = weights.build_core_model()
        return ClassifierModel(
            stored.path,
            labels,
            core_model,
            stored.files(),
            stored.identity,
            label_words=[stored.config.classifier.label_prefix + label for label in labels],
            output_kind=weights.output_kind,
            stored=stored,
            embeddings=weights.embeddings,
            scoring=(weights.scale, weights.calibration) if weights.scale else None,
        )

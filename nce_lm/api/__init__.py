"""Training and using a model from Python, as the command line does."""

from nce_lm.api.classifier import Classifier, load_classifier, train_classifier
from nce_lm.api.model import Model, load, load_vectors
from nce_lm.api.scores import Score
from nce_lm.api.training import train, train_vectors

__all__ = [
    "Classifier",
    "Model",
    "Score",
    "load",
    "load_classifier",
    "load_vectors",
    "train",
    "train_classifier",
    "train_vectors",
]

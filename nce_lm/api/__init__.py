"""Training and using a model from Python, as the command line does."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from nce_lm.api import classifier, model, training
from nce_lm.api.classifier import Classifier
from nce_lm.api.model import Model
from nce_lm.api.scores import Score
from nce_lm.text.cache import forget_stale_text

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

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _entry_point(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make the function start as a command does, by clearing the cache of stale text."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        forget_stale_text()
        return function(*arguments, **keywords)

    call.__module__ = __name__  # where pickle must look for it
    return call


load = _entry_point(model.load)
load_classifier = _entry_point(classifier.load_classifier)
load_vectors = _entry_point(model.load_vectors)
train = _entry_point(training.train)
train_classifier = _entry_point(classifier.train_classifier)
train_vectors = _entry_point(training.train_vectors)

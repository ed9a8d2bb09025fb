"""Train language models, word vectors and classifiers fast, with noise-contrastive estimation.

This module lists the public names, which docs/python.md describes. Most of them are defined in
`nce_lm.api`, which is the place to start reading.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nce_lm.base.errors import ConfigError, NceLmError

if TYPE_CHECKING:
    from nce_lm.api.classifier import Classifier, load_classifier
    from nce_lm.api.model import Model, load
    from nce_lm.api.scores import Score
    from nce_lm.api.training import train, train_classifier, train_vectors
    from nce_lm.api.vectors import Vectors, load_vectors
    from nce_lm.lm.scoring.evaluation import Evaluation
    from nce_lm.nce.layer import NceOutput
    from nce_lm.nce.objectives import nce_loss

__version__ = "0.6.0"

__all__ = [
    "Classifier",
    "ConfigError",
    "Evaluation",
    "Model",
    "NceLmError",
    "NceOutput",
    "Score",
    "Vectors",
    "load",
    "load_classifier",
    "load_vectors",
    "nce_loss",
    "train",
    "train_classifier",
    "train_vectors",
]

# The module that defines each name. It is imported when the name is first used, since some of
# these modules need torch.
_MODULES = {
    "Classifier": "nce_lm.api.classifier",
    "Evaluation": "nce_lm.lm.scoring.evaluation",
    "Model": "nce_lm.api.model",
    "NceOutput": "nce_lm.nce.layer",
    "Score": "nce_lm.api.scores",
    "Vectors": "nce_lm.api.vectors",
    "load": "nce_lm.api.model",
    "load_classifier": "nce_lm.api.classifier",
    "load_vectors": "nce_lm.api.vectors",
    "nce_loss": "nce_lm.nce.objectives",
    "train": "nce_lm.api.training",
    "train_classifier": "nce_lm.api.training",
    "train_vectors": "nce_lm.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nce_lm' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

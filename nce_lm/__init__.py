"""Train language models fast, with noise-contrastive estimation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nce_lm.base.errors import ConfigError, NceLmError

if TYPE_CHECKING:
    from nce_lm.api import (
        Classifier,
        Model,
        Score,
        load,
        load_classifier,
        load_vectors,
        train,
        train_classifier,
        train_vectors,
    )
    from nce_lm.lm.scoring.evaluation import Evaluation
    from nce_lm.nce.layer import NceOutput
    from nce_lm.nce.objectives import nce_loss
    from nce_lm.vectors.public import Vectors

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

# Each is imported when it is first used, since some need torch.
_MODULES = {
    **dict.fromkeys(["Model", "Score", "load", "load_vectors", "train", "train_vectors"], "api"),
    **dict.fromkeys(["Classifier", "load_classifier", "train_classifier"], "api"),
    "Vectors": "vectors.public",
    "Evaluation": "lm.scoring.evaluation",
    "NceOutput": "nce.layer",
    "nce_loss": "nce.objectives",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nce_lm' has no attribute {name!r}")
    return getattr(import_module(f"nce_lm.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

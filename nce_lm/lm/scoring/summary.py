"""What `nce-lm info` says about a language model or a mixture."""

from dataclasses import asdict
from typing import Any

from nce_lm.lm.backends.base import Backend
from nce_lm.lm.backends.calibration import get_calibration
from nce_lm.lm.backends.log_z import default_log_z
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.migrations import reported_figures
from nce_lm.lm.model import LanguageModel
from nce_lm.storage.layout import SPLITS
from nce_lm.storage.quantisation import is_word_table
from nce_lm.storage.stored_model import StoredModel

# These are stored with the weights, but are not learnt by gradients.
_NOT_PARAMETERS = ("log_unigram", "gate.sharpness", "gate.corrections")


def describe_model(backend: Backend) -> dict[str, Any]:
    """Return the model's report, with its size and with how it finds ln Z."""
    if not isinstance(backend, NetworkBackend):
        return describe_mixture(backend.model.source)
    model = backend.model
    return {
        **model.source.describe(),
        "parameters": _count_parameters(model),
        **{split: reported_figures(model.source, split) for split in SPLITS},
        "default_log_z": default_log_z(model),
        "calibration": asdict(get_calibration(backend)),
    }


def describe_mixture(stored: StoredModel) -> dict[str, Any]:
    """Return a mixture's report, with its members. They need not be loaded for this."""
    return stored.describe() | {"parts": stored.manifest["parts"], "default_log_z": "learnt"}


def _count_parameters(model: LanguageModel) -> int:
    settings = model.config.model
    num_tables = 1 if settings.tied else 2
    # A table may be quantised, so its arrays do not say how many numbers it stands for.
    count = num_tables * len(model.vocabulary) * (settings.dim or 0)
    for name, array in model.weights.items():
        if not is_word_table(name) and name not in _NOT_PARAMETERS:
            count += array.size
    return count

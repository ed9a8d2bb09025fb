"""Every adapter takes a loaded model, one from `nce_lm.kenlm`, or the path of a stored model."""

from nce_lm import kenlm
from nce_lm.api.model import Model, load
from nce_lm.io.files import PathLike

ModelOrPath = Model | kenlm.Model | PathLike


def as_model(model: ModelOrPath) -> Model:
    """Return the argument as an `nce_lm.Model`, loading it on the CPU if it is a path."""
    if isinstance(model, Model):
        return model
    if isinstance(model, kenlm.Model):
        return model._model
    return load(model, device="cpu")

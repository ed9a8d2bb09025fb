"""What the classes for each decoder share."""

from importlib import import_module
from typing import Any

from nce_lm import kenlm
from nce_lm.api.model import Model, load
from nce_lm.base.errors import NceLmError
from nce_lm.io.files import PathLike

Given = Model | kenlm.Model | PathLike


def model_of(given: Given) -> Model:
    model = given._model if isinstance(given, kenlm.Model) else given
    return model if isinstance(model, Model) else load(model, device="cpu")


def base(module: str, name: str, package: str) -> Any:
    """The decoder's class or, if it is not installed, one that says so when it is used."""
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        message = (
            f"this decoder needs {package} ({error}). Install it with `pip install {package}`."
        )

    class Missing:
        def __init__(self) -> None:
            raise NceLmError(message)

    return Missing

"""Lets an adapter subclass a class from a library that may not be installed."""

from importlib import import_module
from typing import Any

from nce_lm.base.errors import NceLmError, pip_install


def optional_base_class(module: str, name: str, package: str) -> Any:
    """Return the class `module.name`, which comes from `pip install package`.

    If it cannot be imported, return a stand-in whose constructor says what to install. So an
    adapter can always be imported, and fails only when it is used.
    """
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        message = (
            f"this decoder needs {package} ({error}). Install it with `{pip_install()} {package}`."
        )

    class Missing:
        def __init__(self) -> None:
            raise NceLmError(message)

    return Missing

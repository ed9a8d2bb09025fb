"""A model pickles as its path, so that a pool's workers map one copy of it.

By the time that it is unpickled, another model may have taken that path. So the pickle also holds
the model's *identity*, a value that tells it from any other, and loading it again checks that.
"""

import multiprocessing
from collections.abc import Callable, Hashable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import python_names

_Model = TypeVar("_Model")

# Takes a path and the options that a model was loaded with. Returns the model and its identity.
Loader = Callable[[Path, Any], tuple[_Model, Hashable]]

# A pool sends the model with every task, so a process keeps the latest few of each kind.
_CACHED_MODELS = 4


def pickle_as_path(
    load: Loader[Any], path: Path, options: Hashable, identity: Hashable
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return what `__reduce__` must return for a model that `load(path, options)` gives."""
    return _unpickle, (load, path, options, identity)


def load_again(load: Loader[_Model], path: Path, options: Hashable, identity: Hashable) -> _Model:
    """Load the model at that path. Raise NceLmError if it is not the one with that identity."""
    with python_names():
        model, current_identity = load(path, options)
    if current_identity != identity:
        raise NceLmError(f"{path} has been replaced since it was loaded. Load it again.")
    return model


def _unpickle(load: Loader[Any], path: Path, options: Hashable, identity: Hashable) -> object:
    """Load a model while it is being unpickled.

    A pool's worker dies if unpickling its task fails, and the pool then waits for that task for
    ever. So in a child process, a failure is put off until the model is used, where the pool passes
    it on to the caller.
    """
    try:
        return _cached(load)(path, options, identity)
    except NceLmError as error:
        if multiprocessing.parent_process() is None:
            raise
        return _Unavailable(str(error))


@cache
def _cached(load: Loader[Any]) -> Callable[..., object]:
    """Return `load_again` for one kind of model, with a cache of its own."""
    return lru_cache(maxsize=_CACHED_MODELS)(partial(load_again, load))


class _Unavailable:
    """Stands in for a model that could not be loaded, and says why whenever it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _fail(self, *_: object) -> NoReturn:
        raise NceLmError(self._reason)

    # Python looks up operators on the class, so `__getattr__` alone would not catch them.
    __getattr__ = __getitem__ = __contains__ = __iter__ = __len__ = __reduce__ = _fail

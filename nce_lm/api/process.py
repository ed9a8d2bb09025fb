"""Working inside a caller's process, with its threads, its torch and its arguments."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn, TypeVar, cast

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import python_names
from nce_lm.base.system import allowed_cores

Loaded = TypeVar("Loaded")


@contextmanager
def with_torch(device: Any = None, threads: int | None = None, **arguments: str) -> Iterator[None]:
    """Whatever autocast and gradient modes the caller is in, and with messages in its terms."""
    if "torch" not in sys.modules:  # so it is in none
        with python_names(**arguments):
            yield
        return
    import torch

    from nce_lm.devices.runtime import computing_on

    with (
        python_names(**arguments),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        computing_on(device, threads) if device else nullcontext(),
    ):
        yield


def unpickled(load: Callable[..., Loaded], *arguments: object) -> Loaded:
    """Load a model again while it is being unpickled. `__reduce__` methods name this function.

    A pool's worker dies if unpickling its task fails, and the pool then waits for that task for
    ever. So in a child process, a failure is put off until the model is used, where the pool passes
    it on to the caller.
    """
    try:
        return load(*arguments)
    except NceLmError as error:
        if multiprocessing.parent_process() is None:
            raise
        return cast(Loaded, _Unavailable(str(error)))


class _Unavailable:
    """Stands in for a model that could not be loaded, and says why whenever it is used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _fail(self, *_: object) -> NoReturn:
        raise NceLmError(self._reason)

    __getattr__ = __getitem__ = __contains__ = __iter__ = __len__ = __reduce__ = _fail


def usual_threads() -> int:
    """As many as torch uses, or would use."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return (chosen.isdecimal() and int(chosen)) or allowed_cores()


def file_name(value: object, argument: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"`{argument}` takes a file's name, not a {type(value).__name__}.")
    return os.fsdecode(value)

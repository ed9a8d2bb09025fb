"""Working inside someone else's process.

A command has its process to itself, and may tune it. A Python call is a guest in the caller's
program. It must use no more threads than that program expects, give the same answers whatever
state torch is in, and put back what it changes.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from nce_lm.base.names import is_in_command, python_names
from nce_lm.devices.limits import allowed_cores
from nce_lm.io.snapshots import remove_unused_snapshots
from nce_lm.text.cache import remove_stale_entries

if TYPE_CHECKING:
    from nce_lm.devices.torch_runtime import TorchRuntime

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def clear_leftovers() -> None:
    """Delete what earlier processes left behind: unused snapshots, and stale text in the cache."""
    remove_unused_snapshots()
    remove_stale_entries()


def entry_point(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a public function begin as every command does, with `clear_leftovers`."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not is_in_command():
            clear_leftovers()
        return function(*arguments, **keywords)

    return call


@contextmanager
def default_torch_modes() -> Iterator[None]:
    """Inside the block, turn autocast off and gradients on, whatever the caller has chosen."""
    if "torch" not in sys.modules:  # The caller cannot have chosen anything, then.
        yield
        return
    import torch

    with (
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


def default_threads() -> int:
    """Return the number of threads that torch uses in this process, or would use if imported."""
    torch = sys.modules.get("torch")
    if torch:
        return int(torch.get_num_threads())
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return allowed_cores()


@contextmanager
def borrowing_torch(
    runtime: "TorchRuntime", threads: int | None, **argument_keys: str
) -> Iterator[None]:
    """Set torch up for a model inside the block, and then put back the caller's settings.

    Messages name Python's arguments meanwhile. The keywords are passed to `python_names`.
    """
    from nce_lm.devices.torch_setup import computing_on

    with (
        python_names(**argument_keys),
        default_torch_modes(),
        computing_on(runtime.device, threads),
    ):
        yield

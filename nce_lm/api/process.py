"""Working inside a caller's process, with its threads, its torch and its arguments."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from nce_lm.config.names import python_names
from nce_lm.system import allowed_cores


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

"""numba, for the few loops that torch cannot run fast on a CPU."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(*, fastmath: bool | set[str], is_inner: bool = False) -> Callable[[Any], Any]:
    """Threads can run such a function side by side. Only compiled code can call an inner one,
    which spares compiling wrappers for Python.
    """
    options: dict[str, Any] = {"nogil": True, "fastmath": fastmath, "error_model": "numpy"}
    if is_inner:
        options |= {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=not is_inner, **options)(function)
        except RuntimeError:  # there is no folder that it can write to
            return numba.njit(**options)(function)

    return decorate

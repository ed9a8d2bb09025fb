"""How long work reports on itself, without knowing of a terminal. As with logs, whoever wants to
see it says so once.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Update = Callable[..., None]  # takes how much is done, and perhaps a detail to show
Display = Callable[[str, float | None, float], AbstractContextManager[Update]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


def ignore(done: float, detail: str = "") -> None:
    pass


def task(
    label: str, total: float | None = None, start: float = 0
) -> AbstractContextManager[Update]:
    """Yields a function to call with how much of `total` is done. `start` was done before."""
    display = _display.get()
    return display(label, total, start) if display else nullcontext(ignore)


@contextmanager
def showing(display: Display | None) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)

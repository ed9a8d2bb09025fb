"""Lets long work report its progress, without knowing whether anyone is watching.

It works like logging. The work opens a `progress_task` and updates it. That does nothing, unless a
caller further up has installed a display with `showing_progress`, as the command line does on a
terminal.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

# This is called with how much of the total is done, and optionally with a detail to show.
ProgressCallback = Callable[..., None]
# This is called with the arguments of `progress_task`, and shows the task within a block.
ProgressDisplay = Callable[[str, float | None, float], AbstractContextManager[ProgressCallback]]

_display: ContextVar[ProgressDisplay | None] = ContextVar("display", default=None)


def ignore_progress(done: float, detail: str = "") -> None:
    """Do nothing. This is the `ProgressCallback` of work that nobody is watching."""


def progress_task(
    label: str, total: float | None = None, start: float = 0
) -> AbstractContextManager[ProgressCallback]:
    """Return a context that yields a function, to be called with how much of `total` is done.

    `total` is None if the amount of work is unknown. `start` is how much was done earlier, as by a
    run that is now being resumed.
    """
    display = _display.get()
    if display is None:
        return nullcontext(ignore_progress)
    return display(label, total, start)


@contextmanager
def showing_progress(display: ProgressDisplay | None) -> Iterator[None]:
    """Show the tasks that start within the block on that display. None hides them."""
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)

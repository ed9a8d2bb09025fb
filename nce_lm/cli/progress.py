"""Shows the progress of a task: as a bar on a terminal, or as lines in a log.

Each of the two is a `Display`, as `nce_lm/base/progress.py` defines it. It takes the task's label,
its total amount of work if that is known, and the amount that was done before it began.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rich.console import Console

from nce_lm.base import units
from nce_lm.base.errors import log
from nce_lm.base.progress import ProgressCallback

if TYPE_CHECKING:
    from rich.progress import Progress

# A log gets its first line after a few seconds. Each later one waits for a fifth of the time that
# the task has taken so far, within these bounds, so that a long task does not flood the log.
_FIRST_LINE_SECONDS = 5
_MIN_LINE_SECONDS = 10
_MAX_LINE_SECONDS = 600


class Bars:
    """Draws a bar for each task, once the task has lasted for `delay` seconds.

    Closing `cleanup` removes any bar that is still there.
    """

    def __init__(self, console: Console, cleanup: ExitStack, delay: float) -> None:
        self._console = console
        self._cleanup = cleanup
        self._delay = delay

    @contextmanager
    def __call__(self, label: str, total: float | None, start: float) -> Iterator[ProgressCallback]:
        bar = _make_bar(self._console)
        task = bar.add_task(label, total=total, detail="")
        began = time.monotonic()

        def update(done: float, detail: str = "") -> None:
            elapsed = time.monotonic() - began
            detail = _add_time_left(detail, start, done, total, elapsed)
            bar.update(task, completed=done, detail=detail)
            if elapsed >= self._delay:
                bar.start()

        # A task in a generator that was abandoned never reaches the `finally` below.
        self._cleanup.callback(bar.live.stop)
        try:
            update(start)
            yield update
        finally:
            bar.live.stop()


@contextmanager
def log_lines(label: str, total: float | None, start: float) -> Iterator[ProgressCallback]:
    """Log a line now and then, further apart as the work goes on."""
    began = time.monotonic()
    next_line_at = began + _FIRST_LINE_SECONDS

    def update(done: float, detail: str = "") -> None:
        nonlocal next_line_at
        now = time.monotonic()
        if now < next_line_at:
            return
        elapsed = now - began
        next_line_at = now + min(max(_MIN_LINE_SECONDS, elapsed / 5), _MAX_LINE_SECONDS)
        percentage = f" {done / total:4.0%}" if total else ""
        detail = _add_time_left(detail, start, done, total, elapsed)
        log.info(f"{label}{percentage}  {detail}".strip())

    yield update


def _make_bar(console: Console) -> "Progress":
    # These are slow to import, and a command in a shell pipeline never needs them.
    from rich import progress
    from rich.table import Column

    unwrapped = Column(no_wrap=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=unwrapped),
        progress.BarColumn(None, table_column=Column(ratio=1)),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False, table_column=unwrapped),
        console=console,
        transient=True,
        expand=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )


def _add_time_left(
    detail: str, start: float, done: float, total: float | None, elapsed: float
) -> str:
    """Return the detail with an estimate of the time left, once there is enough to go on."""
    if not total or not start < done < total or elapsed < 1:
        return detail
    seconds_left = elapsed * (total - done) / (done - start)
    return f"{detail}  {units.format_duration(seconds_left)} left".strip()

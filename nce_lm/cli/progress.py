"""Shows the progress of a task: as a bar on a terminal, or as lines in a log.

It is a display, as `nce_lm/base/progress.py` defines those. It takes the task's label, its total
amount of work if that is known, and the amount that was done before it began.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from nce_lm.base import units
from nce_lm.base.errors import log
from nce_lm.base.progress import ProgressCallback, ignore_progress

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_STREAMING_DELAY = 2  # A command that streams its results shows nothing for this many seconds.

# A log gets its first line after a few seconds. Each later one waits for a fifth of the time that
# the task has taken so far, within these bounds, so that a long task does not flood the log.
_FIRST_LINE_SECONDS = 5
_MIN_LINE_SECONDS = 10
_MAX_LINE_SECONDS = 600


class _Task(NamedTuple):
    label: str
    total: float | None
    start: float  # How much was done before it began.
    began: float  # When that was, by `time.monotonic`.


class Display:
    """Shows each task as a bar if the console is interactive, and otherwise as lines in the log.

    If the command `streams_results`, a task is not shown at first, and no bar is drawn over the
    results. `get_console` is called only when there is something to show, since it may be slow.
    Closing `cleanup` removes any bar that is still there.
    """

    def __init__(
        self, get_console: Callable[[], "Console"], cleanup: ExitStack, streams_results: bool
    ) -> None:
        self._get_console = get_console
        self._cleanup = cleanup
        self._streams_results = streams_results

    @contextmanager
    def __call__(self, label: str, total: float | None, start: float) -> Iterator[ProgressCallback]:
        task = _Task(label, total, start, began=time.monotonic())
        delay = _STREAMING_DELAY if self._streams_results else 0
        show: ProgressCallback | None = None
        with ExitStack() as stack:

            def update(done: float, detail: str = "") -> None:
                nonlocal show
                if show is None and time.monotonic() - task.began >= delay:
                    show = self._begin_to_show(task, stack)
                if show:
                    show(done, detail)

            update(start)
            yield update

    def _begin_to_show(self, task: _Task, until_task_ends: ExitStack) -> ProgressCallback:
        console = self._get_console()
        if not console.is_interactive:
            return _show_as_log_lines(task)
        if self._streams_results and sys.stdout.isatty():
            return ignore_progress
        bar = _make_bar(console)
        until_task_ends.callback(bar.live.stop)
        # A task in a generator that was abandoned never ends.
        self._cleanup.callback(bar.live.stop)
        return _show_as_bar(task, bar)


def _show_as_bar(task: _Task, bar: "Progress") -> ProgressCallback:
    task_id = bar.add_task(task.label, total=task.total, detail="")

    def show(done: float, detail: str) -> None:
        bar.update(task_id, completed=done, detail=_add_time_left(detail, task, done))
        bar.start()

    return show


def _show_as_log_lines(task: _Task) -> ProgressCallback:
    """Return a function that logs a line now and then, further apart as the work goes on."""
    next_line_at = task.began + _FIRST_LINE_SECONDS

    def show(done: float, detail: str) -> None:
        nonlocal next_line_at
        now = time.monotonic()
        if now < next_line_at:
            return
        elapsed = now - task.began
        next_line_at = now + min(max(_MIN_LINE_SECONDS, elapsed / 5), _MAX_LINE_SECONDS)
        percentage = f" {done / task.total:4.0%}" if task.total else ""
        log.info(f"{task.label}{percentage}  {_add_time_left(detail, task, done)}".strip())

    return show


def _make_bar(console: "Console") -> "Progress":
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


def _add_time_left(detail: str, task: _Task, done: float) -> str:
    """Return the detail with an estimate of the time left, once there is enough to go on."""
    elapsed = time.monotonic() - task.began
    if not task.total or not task.start < done < task.total or elapsed < 1:
        return detail
    seconds_left = elapsed * (task.total - done) / (done - task.start)
    return f"{detail}  {units.format_duration(seconds_left)} left".strip()

"""Progress: bars on a terminal, and lines in a log."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from nce_lm import units
from nce_lm.progress import Progress, Update

log = logging.getLogger(__name__)


class Bars(Progress):
    def __init__(self, console: Console, displays: ExitStack, delay: float) -> None:
        self._console = console
        self._displays = displays
        self._delay = delay

    @contextmanager
    def task(self, label: str, total: float | None, start: float = 0) -> Iterator[Update]:
        whole = Column(no_wrap=True)
        display = bars.Progress(
            bars.TextColumn("{task.description}", markup=False, table_column=whole),
            bars.BarColumn(None, table_column=Column(ratio=1)),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[detail]}", markup=False, table_column=whole),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task, began = display.add_task(label, total=total, detail=""), time.monotonic()

        def update(done: float, detail: str = "") -> None:
            detail = _with_time_left(detail, start, done, total, began)
            display.update(task, completed=done, detail=detail)
            if time.monotonic() - began >= self._delay:
                display.start()

        # A task in a generator that was abandoned never reaches its own `finally`.
        self._displays.callback(display.live.stop)
        try:
            update(start)
            yield update
        finally:
            display.live.stop()


class Lines(Progress):
    """For a log file: a line now and then, further apart as the work goes on."""

    @contextmanager
    def task(self, label: str, total: float | None, start: float = 0) -> Iterator[Update]:
        began = time.monotonic()
        due = began + 5

        def update(done: float, detail: str = "") -> None:
            nonlocal due
            now = time.monotonic()
            if now >= due:
                due = now + min(max(10, (now - began) / 5), 600)
                share = f" {done / total:4.0%}" if total else ""
                detail = _with_time_left(detail, start, done, total, began)
                log.info(f"{label}{share}  {detail}".strip())

        yield update


def _with_time_left(
    detail: str, start: float, done: float, total: float | None, began: float
) -> str:
    elapsed = time.monotonic() - began
    if not total or not start < done < total or elapsed < 1:
        return detail
    return f"{detail}  {units.duration(elapsed * (total - done) / (done - start))} left".strip()

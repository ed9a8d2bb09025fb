"""Progress as a bar on a terminal, or as lines in a log."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console

from nce_lm.base import units
from nce_lm.base.errors import log
from nce_lm.base.progress import Update


@contextmanager
def as_bar(
    console: Console, stack: ExitStack, delay: float, label: str, total: float | None, start: float
) -> Iterator[Update]:
    from rich import progress as bars  # which a pipeline need not wait for
    from rich.table import Column

    whole = Column(no_wrap=True)
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False, table_column=whole),
        bars.BarColumn(None, table_column=Column(ratio=1)),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False, table_column=whole),
        console=console,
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
        if time.monotonic() - began >= delay:
            display.start()

    # A task in a generator that was abandoned never reaches its own `finally`.
    stack.callback(display.live.stop)
    try:
        update(start)
        yield update
    finally:
        display.live.stop()


@contextmanager
def in_lines(label: str, total: float | None, start: float) -> Iterator[Update]:
    """Now and then, further apart as the work goes on."""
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

"""How long work reports on itself, without knowing of a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Update(Protocol):
    def __call__(self, done: float, detail: str = "") -> None: ...


def ignore(done: float, detail: str = "") -> None:
    pass


class Progress:
    """Shows nothing. The command line has subclasses that do."""

    @contextmanager
    def task(self, label: str, total: float | None, start: float = 0) -> Iterator[Update]:
        """Yields a function to call with how much of `total` is done. `start` was done before."""
        yield ignore


SILENT = Progress()

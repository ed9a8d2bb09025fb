"""Standard error: messages, progress, and the exit status of a failure."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO, cast

import typer
from rich.console import Console
from rich.text import Text

from nce_lm.cli.displays import Bars, Lines
from nce_lm.errors import Interrupted, NceLmError
from nce_lm.progress import SILENT, Progress
from nce_lm.runtime.place import find_place
from nce_lm.runtime.signals import on_stop_signal

log = logging.getLogger("nce_lm")


@contextmanager
def reporting(quiet: bool, *, streams: bool = False, ranked: bool = False) -> Iterator[Progress]:
    """Shows a command's messages and progress, and turns its failures into exit statuses.

    If it `streams` its results, a bar must not be drawn over them. If it is `ranked`, rank 0
    speaks for all under torchrun, and the others show only their failures.
    """
    console = Console(
        file=cast(TextIO, _Lenient(sys.stderr)), markup=False, emoji=False, highlight=False
    )
    handler = _Messages(console)
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    try:
        if ranked and (rank := find_place().rank):
            log.setLevel(logging.ERROR)
            handler.setFormatter(logging.Formatter(f"rank {rank}: %(message)s"))
            quiet = True
        with on_stop_signal(_interrupt), ExitStack() as displays:
            if quiet or (streams and console.is_interactive and sys.stdout.isatty()):
                yield SILENT
            elif console.is_interactive:
                yield Bars(console, displays, delay=2 * streams)
            else:
                yield Lines()
    except BrokenPipeError:  # as under `| head`, which has all that it wants
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except Interrupted as stop:
        log.critical(str(stop))
        raise typer.Exit(stop.exit_status) from None
    except NceLmError as error:
        log.error(str(error))
        raise typer.Exit(error.exit_status) from None
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        log.error(
            f"{where}{error.strerror or error}. Check the free space and the permissions of the "
            f"run folder and of the temporary folder, {tempfile.gettempdir()} (TMPDIR)."
        )
        raise typer.Exit(1) from None
    finally:
        log.removeHandler(handler)


def printable(text: str) -> str:
    """Names come from users' files, and must not be able to steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def discard_output(descriptor: int) -> None:
    """For a stream that has failed: Python would try to flush the rest at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _interrupt(signal_number: int) -> None:
    raise Interrupted(signal_number)


class _Lenient:
    """A closed terminal or log must not end the work, so what it cannot take is dropped."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            if self._stream:
                self._stream.write(text)
                self._stream.flush()
        except OSError:
            with suppress(OSError):
                discard_output(self.fileno())

    def flush(self) -> None:
        pass


class _Messages(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        labels = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "bold red")}
        label = labels.get(record.levelno, ("", ""))
        message = printable(self.format(record))
        if self._console.is_interactive:
            self._console.print(Text.assemble(label, message))
        else:
            self._console.file.write(f"{label[0]}{message}\n")

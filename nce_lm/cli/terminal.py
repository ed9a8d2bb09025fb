"""Shows a command's messages and progress on standard error, and gives it its exit status.

The rest of the package only logs, reports progress and raises errors. `reporting` decides how those
look to someone in a shell.
"""

import logging
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO, cast

import typer

from nce_lm.base.errors import Interrupted, NceLmError, log, pip_install
from nce_lm.base.progress import showing_progress
from nce_lm.base.properties import cached_property
from nce_lm.base.signals import on_stop_signal
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli.output import discard_output
from nce_lm.cli.progress import Display
from nce_lm.devices.ranks import read_rank_info

if TYPE_CHECKING:
    from rich.console import Console

# The prefix and the style of a message, by its level. Other levels have neither.
_PREFIXES = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "bold red")}

_NOT_IN_LIGHT_INSTALL = ("torch", "huggingface_hub")


@contextmanager
def reporting(
    quiet: bool, *, streams_results: bool = False, is_distributed: bool = False
) -> Iterator[None]:
    """Show a command's messages and progress, and turn its failures into exit statuses.

    If it `streams_results`, no bar is drawn over them. If it `is_distributed` and runs under
    torchrun, rank 0 speaks for all, and the other ranks show only their failures.
    """
    handler = _MessageHandler(cast(TextIO, _LenientStream(sys.stderr)))
    with ExitStack() as stack:
        log.addHandler(handler)
        stack.callback(log.removeHandler, handler)
        log.setLevel(logging.WARNING if quiet else logging.INFO)
        stack.enter_context(_exiting_on_failure())

        rank = read_rank_info().rank if is_distributed else 0
        if rank > 0:
            log.setLevel(logging.ERROR)
            handler.setFormatter(logging.Formatter(f"rank {rank}: %(message)s"))
        stack.enter_context(on_stop_signal(_raise_interrupted))
        is_silent = quiet or rank > 0
        display = None if is_silent else Display(lambda: handler.console, stack, streams_results)
        stack.enter_context(showing_progress(display))
        yield


@contextmanager
def _exiting_on_failure() -> Iterator[None]:
    """Turn each failure that is not a bug into a message and an exit status."""
    try:
        yield
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except Interrupted as stop:
        log.critical(str(stop))
        raise typer.Exit(stop.exit_status) from None
    except NceLmError as error:
        log.error(str(error))
        raise typer.Exit(error.exit_status) from None
    except ModuleNotFoundError as error:
        name = error.name
        if name not in _NOT_IN_LIGHT_INSTALL:
            raise
        log.error(f"this needs {name}, which a light install lacks. Run `{pip_install()} {name}`.")
        raise typer.Exit(1) from None
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        log.error(
            f"{where}{error.strerror or error}. Check the free space and the permissions of the "
            f"run folder and of the temporary folder, {tempfile.gettempdir()} (TMPDIR)."
        )
        raise typer.Exit(1) from None


def _raise_interrupted(signal_number: int) -> None:
    raise Interrupted(signal_number)


class _LenientStream:
    """Drops what a stream cannot take, since a closed terminal or log must not end the work."""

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
        """Do nothing, since `write` has flushed already."""


class _MessageHandler(logging.Handler):
    """Prints log messages: in colour and above any bar on a terminal, and plainly elsewhere."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream

    @cached_property
    def console(self) -> "Console":
        """It is made on demand, since rich is slow to import, and many commands say nothing."""
        from rich.console import Console

        return Console(file=self._stream, markup=False, emoji=False, highlight=False)

    def emit(self, record: logging.LogRecord) -> None:
        from rich.text import Text

        prefix, style = _PREFIXES.get(record.levelno, ("", ""))
        message = escape_unprintable(self.format(record))
        if self.console.is_interactive:
            self.console.print(Text.assemble((prefix, style), message))
        else:
            self._stream.write(f"{prefix}{message}\n")

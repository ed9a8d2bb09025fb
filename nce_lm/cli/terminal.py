"""Standard output for results; standard error for messages, progress and failures."""

import json
import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any, TextIO, cast

import typer
from rich.console import Console
from rich.text import Text

from nce_lm.base.errors import Interrupted, NceLmError, cannot_write, log, printable
from nce_lm.base.progress import showing
from nce_lm.base.system import find_place, on_stop_signal
from nce_lm.cli.displays import as_bar, in_lines

_CONTROL_CODE = re.compile(
    rb"[\0-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)|\xc2[\x80-\x9f]"
    # Bidirectional embeddings, overrides and isolates would reorder the figures beside a word.
    rb"|\xe2\x80[\xaa-\xae]|\xe2\x81[\xa6-\xa9]"
)
_ROWS = {
    "perplexity": ("perplexity", ",.2f"),
    "perplexity_known": ("  without OOV", ",.2f"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "tokens": ("tokens", ","),
    "oov": ("  OOV", ","),
    "lines": ("lines", ","),
    "log_z_mean": ("ln Z, mean", ".3f"),
    "log_z_sd": ("  deviation", ".3f"),
}


@contextmanager
def reporting(quiet: bool, *, streams: bool = False, ranked: bool = False) -> Iterator[None]:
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
        with on_stop_signal(_interrupt), ExitStack() as stack:
            if not console.is_interactive:
                stack.enter_context(showing(None if quiet else in_lines))
            elif not (quiet or (streams and sys.stdout.isatty())):
                stack.enter_context(showing(partial(as_bar, console, stack, 2 * streams)))
            yield
    except BrokenPipeError:  # as under `| head`, which has all that it wants
        raise typer.Exit(128 + signal.SIGPIPE) from None
    except Interrupted as stop:
        log.critical(str(stop))
        raise typer.Exit(stop.exit_status) from None
    except NceLmError as error:
        log.error(str(error))
        raise typer.Exit(error.exit_status) from None
    except ModuleNotFoundError as error:
        if (name := error.name) not in ("torch", "huggingface_hub"):
            raise
        log.error(f"this needs {name}, which a light install lacks. Run `pip install {name}`.")
        raise typer.Exit(1) from None
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        log.error(
            f"{where}{error.strerror or error}. Check the free space and the permissions of the "
            f"run folder and of the temporary folder, {tempfile.gettempdir()} (TMPDIR)."
        )
        raise typer.Exit(1) from None
    finally:
        log.removeHandler(handler)


def print_result(value: object, as_json: bool, text: str) -> None:
    write_out((json.dumps(value) if as_json else text).encode() + b"\n")


def figures_table(
    styles: Mapping[str, tuple[str, str]], columns: Mapping[str, Mapping[str, float]]
) -> str:
    """A column for each text, under its name if it has one."""
    width = max(len(label) for label, _ in styles.values())
    rows = [" " * width + "".join(f" {name:>13}" for name in columns)] if any(columns) else []
    for key, (label, style) in styles.items():
        rows.append(label.ljust(width) + "".join(f" {x[key]:>13{style}}" for x in columns.values()))
    return "\n".join(rows)


evaluation_table = partial(figures_table, _ROWS)


def write_out(data: bytes) -> None:
    """Unchanged, except that users' text must not be able to steer a terminal."""
    if sys.stdout is None:
        raise NceLmError("standard output is closed. Send it to a file or a pipe.")
    if sys.stdout.isatty():
        data = _CONTROL_CODE.sub(lambda code: printable(code[0].decode()).encode(), data)
    try:
        write_to(sys.stdout.buffer, "standard output", data)
    except (BrokenPipeError, NceLmError):
        _discard_output(sys.stdout.fileno())
        raise


def write_to(file: IO[bytes], name: str, data: bytes) -> None:
    try:
        rest = memoryview(data)
        while rest:  # an unbuffered file may take only a part
            rest = rest[file.write(rest) :]
        file.flush()
    except OSError as error:
        if isinstance(error, BrokenPipeError) and name == "standard output":
            raise
        raise cannot_write(name, error) from None


def _discard_output(descriptor: int) -> None:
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
                _discard_output(self.fileno())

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

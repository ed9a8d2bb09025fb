"""What the commands that stream share: their inputs, their models and their outputs."""

import os
import stat
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from nce_lm.cli import options
from nce_lm.cli.terminal import discard_output, log
from nce_lm.corpus.reading.sources import Source, find_sources, refuse_rereading
from nce_lm.errors import ConfigError, NceLmError
from nce_lm.progress import Progress
from nce_lm.runs.locating import find_run

if TYPE_CHECKING:
    from nce_lm.pipelines.pipeline import Pipeline


def open_pipeline(
    texts: Sequence[str] | None, parameters: Mapping[str, Any], progress: Progress
) -> "Pipeline":
    """Checks all that it can before it waits for torch."""
    settings = options.settings(parameters)
    sources = find_sources(texts or ["-"])
    refuse_rereading(sources)
    _refuse_writing_to_inputs(sources, parameters.get("rejected"))
    runs = [find_run(parameters["model"])]
    if against := parameters.get("against"):
        runs.append(find_run(against))
        if runs[0].path.samefile(against):
            raise ConfigError(f"--model and --against are both {against}. Name two runs.")
    from nce_lm.pipelines.pipeline import Pipeline
    from nce_lm.scoring.stored_run import StoredRun

    scorers = [
        StoredRun(run, settings.runtime).scorer(parameters["log_z"], settings.eval.oov_penalty)
        for run in runs
    ]
    if not texts and os.isatty(0):
        log.info("Reading lines from the keyboard. End with Ctrl-D.")
    return Pipeline(sources, settings.input, scorers[0], scorers[1] if against else None, progress)


def write_out(data: bytes) -> None:
    if sys.stdout is None:
        raise NceLmError("standard output is closed. Send it to a file or a pipe.")
    try:
        write_to(sys.stdout.buffer, "standard output", data)
    except (BrokenPipeError, NceLmError):
        discard_output(sys.stdout.fileno())
        raise


def write_to(file: BinaryIO, name: str, data: bytes) -> None:
    try:
        rest = memoryview(data)
        while rest:  # an unbuffered file may take only a part
            rest = rest[file.write(rest) :]
        file.flush()
    except OSError as error:
        if isinstance(error, BrokenPipeError) and name == "standard output":
            raise
        raise cannot_write(name, error) from None


def cannot_write(name: object, error: OSError) -> NceLmError:
    return NceLmError(f"cannot write to {name}: {error.strerror}. Send the output elsewhere.")


def _refuse_writing_to_inputs(sources: Sequence[Source], rejected: Path | None) -> None:
    """Appending to an input would never end, and replacing one would lose it."""
    inputs = {_identity(source.path or 0): source.name for source in sources}
    output, other = _identity(1), rejected and _identity(rejected)
    for identity, name in ((output, "the output"), (other, "--rejected")):
        if identity and identity in inputs:
            raise ConfigError(
                f"{inputs[identity]} is both an input and {name}. Write to a new file."
            )
    if output and output == other:
        raise ConfigError(f"{rejected} is both the output and --rejected. Name two files.")


def _identity(file: Path | int) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(file)  # noqa: PTH116
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None

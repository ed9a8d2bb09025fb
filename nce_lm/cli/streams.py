"""`score`, `filter` and `rescore`."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.options import READING, SCORING, Call, command
from nce_lm.cli.terminal import write_out, write_to
from nce_lm.errors import ConfigError, cannot_write, log
from nce_lm.pipelines import score as scoring
from nce_lm.pipelines.filter import Criteria, filter_lines
from nce_lm.pipelines.rescore import rescore_kaldi, rescore_moses
from nce_lm.pipelines.score import Pipeline, open_pipeline
from nce_lm.text.sources import Source, find_sources

FORMATS = "log10", "perplexity", "jsonl", "kenlm", "surprisal"
Bound = float | None


@command(f"{READING} {SCORING}", streams=True)
def score(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    format: Annotated[
        str | None, options.one_of("--format", FORMATS, "The first is the default")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="KEY", help="To add to each record. Default: nce_lm.")
    ] = None,
    against: options.Against = None,
    leave_out: options.LeaveOut = False,
    log_z: options.LogZ = None,
    json: Annotated[bool, Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Score each line.

    \b
      nce-lm score -m runs/news --format perplexity lines.txt
    """
    format = format or ("jsonl" if json else "log10")
    if json and format != "jsonl":
        raise ConfigError(f"--json means --format jsonl, not {format}. Give only one.")
    if against and format in ("kenlm", "surprisal"):
        raise ConfigError(
            f"--against compares whole lines, and --format {format} lists one model's tokens. "
            "Choose log10, perplexity or jsonl."
        )
    if name is not None and not (name and call.config.input.field and format == "jsonl"):
        raise ConfigError(
            "--name is the key that is added to JSON records. It needs --field and "
            "--format jsonl, and cannot be empty."
        )
    is_careful = format == "surprisal"
    with _pipeline(call, text, model, against, log_z, leave_out, is_careful=is_careful) as pipeline:
        scoring.score(pipeline, format, name or "nce_lm", write_out)


@command(f"{READING} {SCORING}", streams=True)
def filter(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    keep: Annotated[str | None, Option(metavar="30%", help="The best share of the lines.")] = None,
    max_perplexity: Annotated[Bound, Option(metavar="X", help="Drop lines above this.")] = None,
    min_perplexity: Annotated[
        Bound, Option(metavar="X", help="Drop lines below this, such as repetitive junk.")
    ] = None,
    against: options.Against = None,
    max_difference: Annotated[
        Bound, Option(metavar="X", help="With --against: 0 keeps what --model likes better.")
    ] = None,
    rejected: Annotated[
        Path | None, Option(metavar="FILE", parser=options.path, help="For the dropped lines.")
    ] = None,
    leave_out: options.LeaveOut = False,
    log_z: options.LogZ = None,
) -> None:
    """Pass on the lines that a model likes.

    \b
      nce-lm filter --field text --keep 30% crawl.jsonl.gz > clean.jsonl
    """
    bounds = min_perplexity, max_perplexity, max_difference
    criteria = Criteria.from_options(*bounds, keep, has_against=against is not None)
    if rejected == Path("-"):
        raise ConfigError("--rejected needs a file: standard output has the lines that are kept.")
    with _pipeline(call, text, model, against, log_z, leave_out, rejected) as pipeline:
        try:
            file = rejected.open("wb", buffering=0) if rejected else None
        except OSError as error:
            raise cannot_write(rejected, error) from None
        with file or nullcontext():
            reject = partial(write_to, file, str(rejected)) if file else None
            filter_lines(pipeline, criteria, write_out, reject)


@command(f"--encoding --errors {SCORING}", streams=True)
def rescore(
    call: Call,
    format: Annotated[str, options.one_of("--format", ("kaldi", "moses"), "They differ in sign")],
    nbest: Annotated[str | None, Argument(help="An n-best list. Default: standard input.")] = None,
    model: options.Model = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Moses's feature. Default: NCELM0.")
    ] = None,
    log_z: options.LogZ = None,
) -> None:
    """Score an n-best list for Kaldi or Moses.

    \b
      nce-lm rescore -m runs/news --format kaldi words_text > lm_cost
    """
    if name is not None and format == "kaldi":
        raise ConfigError("--name is a feature's name, and only --format moses has features.")
    name = "NCELM0" if name is None else name.removesuffix("=")
    if not (re.fullmatch(r"[^\s|=]+", name) and name.isprintable()):
        raise ConfigError("--name must be one word, with no | or = in it.")
    with _pipeline(call, None if nbest is None else [nbest], model, None, log_z) as pipeline:
        if format == "kaldi":
            rescore_kaldi(pipeline, write_out)
        else:
            rescore_moses(pipeline, name, write_out)


@contextmanager
def _pipeline(
    call: Call,
    texts: Sequence[str] | None,
    model: Path | None,
    against: Path | None,
    log_z: str | None,
    leave_out: bool = False,
    rejected: Path | None = None,
    *,
    is_careful: bool = False,
) -> Iterator[Pipeline]:
    sources = find_sources(texts or ["-"])
    _refuse_writing_to_inputs(sources, rejected)
    with open_pipeline(
        sources, call.config, model, against, log_z, leave_out, call.progress, is_careful=is_careful
    ) as pipeline:
        if not texts and os.isatty(0):
            log.info("Reading lines from the keyboard. End with Ctrl-D.")
        yield pipeline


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

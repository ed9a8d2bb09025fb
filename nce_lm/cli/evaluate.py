import os
import stat
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated

import typer
from typer import Argument

from nce_lm.cli import options
from nce_lm.cli.results import evaluation_table, print_result
from nce_lm.cli.terminal import log, reporting
from nce_lm.corpus.reading.sources import find_sources, refuse_rereading
from nce_lm.errors import ConfigError
from nce_lm.runs.locating import find_run
from nce_lm.runtime.place import find_place


def command(
    invocation: typer.Context,
    text: Annotated[
        list[str] | None,
        Argument(help="Files, folders or -. Default: the held-out text."),
    ] = None,
    model: options.Model = None,
    context: options.Context = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    field: options.Field = None,
    no_oov_penalty: options.NoOovPenalty = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure a model's exact perplexity.

    \b
      nce-lm eval -m runs/news test.txt
    """
    with reporting(quiet, ranked=True) as progress:
        settings = options.settings(invocation.params)
        sources = find_sources(text or ())
        refuse_rereading(sources)
        run, place = find_run(model), find_place()
        if place.ranks > 1 and any(source.size is None or not source.path for source in sources):
            raise ConfigError("every rank reads the text, so it cannot be a pipe. Name a file.")
        if not sources and _has_piped_input():
            log.warning("evaluating the held-out text. To read standard input: nce-lm eval -")
        from nce_lm.runtime.start import running
        from nce_lm.scoring.stored_run import StoredRun

        chosen_context = settings.model.context if context else None
        with running(settings.runtime, place, training=False) as runtime:
            stored = StoredRun(run, settings.runtime, runtime.ranks)
            evaluation = asdict(stored.evaluate(sources, settings, chosen_context, progress))
        if place.rank == 0:
            print_result(evaluation, json, evaluation_table({"": evaluation}))


def _has_piped_input() -> bool:
    with suppress(OSError):
        mode = os.fstat(0).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False

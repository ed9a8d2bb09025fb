from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nce_lm.cli import options
from nce_lm.cli.streams import cannot_write, open_pipeline, write_out, write_to
from nce_lm.cli.terminal import reporting
from nce_lm.errors import ConfigError
from nce_lm.pipelines.criteria import Criteria

Bound = float | None


def command(
    invocation: typer.Context,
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
    log_z: options.LogZ = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    field: options.Field = None,
    no_oov_penalty: options.NoOovPenalty = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Pass on the lines that a model likes.

    \b
      nce-lm filter --field text --keep 30% crawl.jsonl.gz > clean.jsonl
    """
    with reporting(quiet, streams=True) as progress, ExitStack() as stack:
        bounds = min_perplexity, max_perplexity, max_difference
        criteria = Criteria.from_options(*bounds, keep, has_against=against is not None)
        if rejected == Path("-"):
            raise ConfigError(
                "--rejected needs a file: standard output has the lines that are kept."
            )
        pipeline = open_pipeline(text, invocation.params, progress)
        from nce_lm.pipelines.filter import filter_lines

        reject = None
        if rejected:
            try:
                file = stack.enter_context(rejected.open("wb", buffering=0))
            except OSError as error:
                raise cannot_write(rejected, error) from None
            reject = partial(write_to, file, str(rejected))
        filter_lines(pipeline, criteria, write_out, reject)

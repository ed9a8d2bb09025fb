import re
from typing import Annotated

import typer
from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.streams import open_pipeline, write_out
from nce_lm.cli.terminal import reporting
from nce_lm.errors import ConfigError


def command(
    invocation: typer.Context,
    format: Annotated[str, options.one_of("--format", ("kaldi", "moses"), "They differ in sign")],
    nbest: Annotated[str | None, Argument(help="An n-best list. Default: standard input.")] = None,
    model: options.Model = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Moses's feature. Default: NCELM0.")
    ] = None,
    log_z: options.LogZ = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    no_oov_penalty: options.NoOovPenalty = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Score an n-best list for Kaldi or Moses.

    \b
      nce-lm rescore -m runs/news --format kaldi words_text > lm_cost
    """
    with reporting(quiet, streams=True) as progress:
        if name is not None and format == "kaldi":
            raise ConfigError("--name is a feature's name, and only --format moses has features.")
        name = "NCELM0" if name is None else name.removesuffix("=")
        if not (re.fullmatch(r"[^\s|=]+", name) and name.isprintable()):
            raise ConfigError("--name must be one word, with no | or = in it.")
        pipeline = open_pipeline(None if nbest is None else [nbest], invocation.params, progress)
        from nce_lm.pipelines.rescore import rescore_kaldi, rescore_moses

        if format == "kaldi":
            rescore_kaldi(pipeline, write_out)
        else:
            rescore_moses(pipeline, name, write_out)

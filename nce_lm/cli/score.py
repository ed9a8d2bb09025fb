from typing import Annotated

import typer
from typer import Option

from nce_lm.cli import options
from nce_lm.cli.streams import open_pipeline, write_out
from nce_lm.cli.terminal import reporting
from nce_lm.errors import ConfigError

FORMATS = "log10", "perplexity", "jsonl", "kenlm", "surprisal"


def command(
    invocation: typer.Context,
    text: options.Texts = None,
    model: options.Model = None,
    format: Annotated[
        str | None, options.one_of("--format", FORMATS, "The first is the default")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="KEY", help="To add to each record. Default: nce_lm.")
    ] = None,
    against: options.Against = None,
    log_z: options.LogZ = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    field: options.Field = None,
    no_oov_penalty: options.NoOovPenalty = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    json: Annotated[bool, Option("--json", help="The same as --format jsonl.")] = False,
    quiet: options.Quiet = False,
) -> None:
    """Score each line.

    \b
      nce-lm score -m runs/news --format perplexity lines.txt
    """
    with reporting(quiet, streams=True) as progress:
        format = format or ("jsonl" if json else "log10")
        if json and format != "jsonl":
            raise ConfigError(f"--json means --format jsonl, not {format}. Give only one.")
        if against and format in ("kenlm", "surprisal"):
            raise ConfigError(
                f"--against compares whole lines, and --format {format} lists one model's tokens. "
                "Choose log10, perplexity or jsonl."
            )
        if name is not None and not (name and field and format == "jsonl"):
            raise ConfigError(
                "--name is the key that is added to JSON records. It needs --field and "
                "--format jsonl, and cannot be empty."
            )
        pipeline = open_pipeline(text, invocation.params, progress)
        from nce_lm.pipelines.score import score

        score(pipeline, format, name or "nce_lm", write_out)

from typing import Annotated

import typer
from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.streams import write_out
from nce_lm.cli.terminal import reporting
from nce_lm.config.sampling import Sampling
from nce_lm.runs.locating import find_run


def command(
    invocation: typer.Context,
    prompt: Annotated[str, Argument(help="How each line begins.", show_default=False)] = "",
    model: options.Model = None,
    count: Annotated[int, Option("--count", "-n", metavar="N", help="How many lines.")] = 1,
    temperature: Annotated[
        float, Option(metavar="T", help="Lower is safer; 0 takes the likeliest word.")
    ] = Sampling.temperature,
    top_p: Annotated[
        float, Option(metavar="P", help="Draw from the likeliest words, with this much mass.")
    ] = Sampling.top_p,
    max_tokens: Annotated[int, Option(metavar="N", help="To add to a line.")] = Sampling.max_tokens,
    no_unk: Annotated[bool, Option("--no-unk", help="Never draw the unknown word.")] = False,
    sampling_seed: Annotated[
        int | None, Option("--seed", metavar="N", help="Default: a new one each time.")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Sample lines of text.

    \b
      nce-lm generate -m runs/news --count 5 "the bank said"
    """
    with reporting(quiet, streams=True) as progress:
        settings = options.settings(invocation.params)
        sampling = Sampling(count, temperature, top_p, max_tokens, sampling_seed, no_unk)
        run = find_run(model)
        from nce_lm.scoring.generation import generate
        from nce_lm.scoring.stored_run import StoredRun

        lines = generate(StoredRun(run, settings.runtime), prompt, sampling)
        with progress.task("Generating", count) as update:
            for done, line in enumerate(lines, 1):
                write_out(f"{line}\n".encode())
                update(done)

"""`nce-lm plot`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.command import Call, command


@command()
def plot(
    call: Call,
    run: Annotated[
        list[Path] | None,
        Argument(parser=options.path, help="Run folders. Default: the latest run."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="FILE", parser=options.path, help="The .png or .svg file to write.")
    ] = Path("curves.png"),
    x_axis: Annotated[
        str | None,
        options.one_of("--x", ("seconds", "tokens"), "What the x axis shows, by default the first"),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw learning curves, even of a run in progress.

    Curves are labelled by the settings that differ. Losses or perplexities that cannot be compared
    get separate panels.

    \b
      nce-lm plot runs/unigram runs/uniform --x tokens --out curves.svg
    """
    from nce_lm.api.runs import plot_curves

    plot_curves(run or (), x_axis or "seconds", out, overwrite)

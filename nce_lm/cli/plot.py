from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.terminal import log, printable, reporting
from nce_lm.errors import ConfigError, NceLmError, needing_extra
from nce_lm.runs.locating import find_run, latest_trained
from nce_lm.runs.metrics import read_metrics


def command(
    runs: Annotated[
        list[Path] | None,
        Argument(metavar="[RUN]...", parser=options.path, help="Default: the latest run."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="FILE", parser=options.path, help="A .png or an .svg.")
    ] = Path("curves.png"),
    x: Annotated[
        str | None, options.one_of("--x", ("seconds", "tokens"), "The first is the default")
    ] = None,
    quiet: options.Quiet = False,
) -> None:
    """Draw learning curves, even of a run in progress.

    \b
      nce-lm plot runs/small runs/large --x tokens --out curves.svg
    """
    with reporting(quiet):
        if out.suffix.lower() not in (".png", ".svg"):
            raise ConfigError(f"--out {out}: the name must end in .png or .svg.")
        curves = {}
        for path in runs or [latest_trained()]:
            run = find_run(path, None, "plot")
            if not (rows := read_metrics(run)):
                raise NceLmError(f"{run.path} has no metrics yet. Wait until it has trained a bit.")
            curves[printable(str(run.path))] = rows
        with needing_extra("plot", "matplotlib", "`nce-lm plot`"):
            from nce_lm.charts.curves import save_curves
        save_curves(curves, x or "seconds", out)
        log.info(f"Wrote {out}")

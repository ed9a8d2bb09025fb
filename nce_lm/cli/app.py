"""The `nce-lm` command. Nothing here imports torch until a command needs it."""

import atexit
import gc
import time
from typing import Annotated

import typer

from nce_lm import __version__
from nce_lm.cli import evaluate, filter, generate, info, plot, rescore, score, train
from nce_lm.cli.help import Command
from nce_lm.cli.vectors import app as vectors

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("train", cls=Command)(train.command)
app.command("eval", cls=Command)(evaluate.command)
app.command("score", cls=Command)(score.command)
app.command("filter", cls=Command)(filter.command)
app.command("rescore", cls=Command)(rescore.command)
app.command("generate", cls=Command)(generate.command)
app.command("info", cls=Command)(info.command)
app.command("plot", cls=Command)(plot.command)
app.add_typer(vectors.app, name="vectors")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nce-lm {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language models and word vectors fast, by NCE.

    \b
      nce-lm train corpus.txt && nce-lm eval
    """


def main() -> None:
    # Collecting among torch's many objects, as it loads and again at exit, takes a quarter of a
    # short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # --time counts Python's own start-up, which has been all computation.
    app(prog_name="nce-lm", obj=time.monotonic() - time.process_time())

"""Assembles the `nce-lm` program from its commands, and starts it."""

import atexit
import gc
import time
from typing import Annotated

import typer

from nce_lm import __version__
from nce_lm.cli.commands import classifier, vectors
from nce_lm.cli.commands.check import check
from nce_lm.cli.commands.evaluate import evaluate
from nce_lm.cli.commands.export import export
from nce_lm.cli.commands.filter import filter
from nce_lm.cli.commands.generate import generate
from nce_lm.cli.commands.info import info
from nce_lm.cli.commands.interpolate import interpolate
from nce_lm.cli.commands.plot import plot
from nce_lm.cli.commands.rescore import rescore
from nce_lm.cli.commands.score import score
from nce_lm.cli.commands.train import train
from nce_lm.cli.help import ShortGroupHelp, ShortHelp

# Python collects young objects whenever there are this many more of them. Its default is 700.
_COLLECTION_THRESHOLD = 50_000

app = typer.Typer(
    cls=ShortGroupHelp,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("train", cls=ShortHelp)(train)
app.command("eval", cls=ShortHelp)(evaluate)
app.command("score", cls=ShortHelp)(score)
app.command("filter", cls=ShortHelp)(filter)
app.command("rescore", cls=ShortHelp)(rescore)
app.command("generate", cls=ShortHelp)(generate)
app.command("export", cls=ShortHelp)(export)
app.command("interpolate", cls=ShortHelp)(interpolate)
app.command("info", cls=ShortHelp)(info)
app.command("plot", cls=ShortHelp)(plot)
app.command("check", cls=ShortHelp)(check)

_vectors = typer.Typer(
    no_args_is_help=True,
    help="""Train, export, measure and query word vectors.

    \b
      nce-lm vectors train corpus.txt && nce-lm vectors nearest king
    """,
)
_vectors.command("train", cls=ShortHelp)(vectors.train)
_vectors.command("export", cls=ShortHelp)(vectors.export)
_vectors.command("eval", cls=ShortHelp)(vectors.evaluate)
_vectors.command("nearest", cls=vectors.SignedWords)(vectors.nearest)
app.add_typer(_vectors, name="vectors")

_classifier = typer.Typer(
    no_args_is_help=True,
    help="""Train, measure and run classifiers, and fastText's.

    \b
      nce-lm classifier train labelled.txt && nce-lm classifier predict lines.txt
    """,
)
_classifier.command("train", cls=ShortHelp)(classifier.train)
_classifier.command("eval", cls=ShortHelp)(classifier.evaluate)
_classifier.command("predict", cls=ShortHelp)(classifier.predict)
app.add_typer(_classifier, name="classifier")


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"nce-lm {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Train language models, word vectors and classifiers fast, by NCE.

    \b
      nce-lm train corpus.txt && nce-lm eval
    """


def main() -> None:
    """Run the command that the process was started with."""
    # Collecting garbage among torch's many objects, as it loads and again at exit, would take a
    # quarter of a short command's time.
    gc.set_threshold(_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)
    # --time includes Python's own start-up. That was all computation, so it took the processor
    # time that has been used so far.
    started = time.monotonic() - time.process_time()
    app(prog_name="nce-lm", obj=started)

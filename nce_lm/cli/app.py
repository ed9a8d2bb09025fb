"""The `nce-lm` command."""

import atexit
import gc
import time
from typing import Annotated

import typer

from nce_lm import __version__
from nce_lm.cli import classifier, machine, models, streams, train, vectors
from nce_lm.cli.options import ShortGroupHelp, ShortHelp

app = typer.Typer(
    cls=ShortGroupHelp,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("train", cls=ShortHelp)(train.language_model)
app.command("eval", cls=ShortHelp)(models.evaluate)
app.command("score", cls=ShortHelp)(streams.score)
app.command("filter", cls=ShortHelp)(streams.filter)
app.command("rescore", cls=ShortHelp)(streams.rescore)
app.command("generate", cls=ShortHelp)(models.generate)
app.command("export", cls=ShortHelp)(models.export)
app.command("interpolate", cls=ShortHelp)(models.interpolate)
app.command("info", cls=ShortHelp)(models.info)
app.command("plot", cls=ShortHelp)(models.plot)
app.command("check", cls=ShortHelp)(machine.check)

_vectors = typer.Typer(
    no_args_is_help=True,
    help="""Train, export, measure and query word vectors.

    \b
      nce-lm vectors train corpus.txt && nce-lm vectors nearest king
    """,
)
_vectors.command("train", cls=ShortHelp)(train.word_vectors)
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
    """Train language models, word vectors and classifiers fast, by NCE.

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

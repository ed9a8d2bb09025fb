"""Assembles the `nce-lm` program from its commands, and starts it."""

import atexit
import gc
import sys
import time
from importlib import import_module
from typing import Annotated

import typer

from nce_lm import __version__
from nce_lm.cli.conversion import QuickGroup
from nce_lm.cli.help import ShortGroupHelp, ShortHelp

# Python collects young objects whenever there are this many more of them. Its default is 700.
_COLLECTION_THRESHOLD = 100_000

# For each command, the name of its module in commands/, which is also that of its function.
_COMMAND_MODULES = {
    "train": "train",
    "eval": "evaluate",
    "score": "score",
    "filter": "filter",
    "rescore": "rescore",
    "generate": "generate",
    "export": "export",
    "interpolate": "interpolate",
    "info": "info",
    "compare": "compare",
    "plot": "plot",
    "check": "check",
}


def make_app(first_argument: str | None = None) -> typer.Typer:
    """Return the program. If the first argument names a command, it has only that one.

    That saves importing the other commands, and building their options.
    """
    app = typer.Typer(
        cls=ShortGroupHelp,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    groups = {"vectors": _make_vectors_group, "classifier": _make_classifier_group}
    names = [*_COMMAND_MODULES, *groups]
    if first_argument in names:
        names = [first_argument]
    for name in names:
        if name in groups:
            app.add_typer(groups[name](), name=name)
        else:
            module_name = _COMMAND_MODULES[name]
            module = import_module(f"nce_lm.cli.commands.{module_name}")
            app.command(name, cls=ShortHelp)(getattr(module, module_name))
    return app


def _make_vectors_group() -> typer.Typer:
    from nce_lm.cli.commands import vectors

    group = typer.Typer(
        cls=QuickGroup,
        no_args_is_help=True,
        help="""Train and use word vectors and text embeddings.

        \b
          nce-lm vectors train corpus.txt && nce-lm vectors nearest king
        """,
    )
    group.command("train", cls=ShortHelp)(vectors.train)
    group.command("embed", cls=ShortHelp)(vectors.embed)
    group.command("search", cls=ShortHelp)(vectors.search)
    group.command("export", cls=ShortHelp)(vectors.export)
    group.command("eval", cls=ShortHelp)(vectors.evaluate)
    group.command("nearest", cls=vectors.SignedWords)(vectors.nearest)
    return group


def _make_classifier_group() -> typer.Typer:
    from nce_lm.cli.commands import classifier

    group = typer.Typer(
        cls=QuickGroup,
        no_args_is_help=True,
        help="""Train and use text classifiers, including fastText models.

        \b
          nce-lm classifier train labelled.txt && nce-lm classifier predict lines.txt
        """,
    )
    group.command("train", cls=ShortHelp)(classifier.train)
    group.command("eval", cls=ShortHelp)(classifier.evaluate)
    group.command("predict", cls=ShortHelp)(classifier.predict)
    return group


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"nce-lm {__version__}")
        raise typer.Exit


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
    app = make_app(sys.argv[1] if len(sys.argv) > 1 else None)
    app(prog_name="nce-lm", obj=started)

import typer

from nce_lm.cli.help import Command
from nce_lm.cli.vectors import evaluate, export, nearest, train

app = typer.Typer(
    no_args_is_help=True,
    help="""Train, export, measure and query word vectors.

    \b
      nce-lm vectors train corpus.txt && nce-lm vectors nearest king
    """,
)
app.command("train", cls=Command)(train.command)
app.command("export", cls=Command)(export.command)
app.command("eval", cls=Command)(evaluate.command)
app.command("nearest", cls=Command)(nearest.command)

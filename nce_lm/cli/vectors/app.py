import typer

from nce_lm.cli.vectors import evaluate, export, nearest, train

app = typer.Typer(no_args_is_help=True, help="Train, export, measure and query word vectors.")
app.command("train")(train.command)
app.command("export")(export.command)
app.command("eval")(evaluate.command)
app.command("nearest")(nearest.command)

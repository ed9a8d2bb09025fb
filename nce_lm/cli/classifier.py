"""`classifier train`, `eval` and `predict`."""

from typing import Annotated, Any

from typer import Argument, Option

from nce_lm.base import units
from nce_lm.base.errors import printable
from nce_lm.base.names import CLASSIFIER_OPTIONS
from nce_lm.classifier import evaluation
from nce_lm.classifier.loading import find_labeller
from nce_lm.cli import options
from nce_lm.cli import train as training
from nce_lm.cli.options import READING, Call, command
from nce_lm.cli.streams import begin_reading
from nce_lm.cli.terminal import figures_table, print_result, write_out
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.io.files import find_sources
from nce_lm.pipelines.labelling import Labelling

Labelled = Annotated[list[str], Argument(help="Lines of `__label__NAME text`, or records.")]

_ROWS = {
    "examples": ("examples", ","),
    "precision_at_1": ("precision at 1", ".2%"),
    "recall_at_1": ("recall at 1", ".2%"),
    "macro_f1": ("macro F1", ".4f"),
    "calibration_error": ("calibration error", ".4f"),
}


@command(
    f"--label --epochs --time --seed --dim --objective --noise-samples {READING} --threads",
    CLASSIFIER_OPTIONS,
)
def train(
    call: Call,
    text: Labelled,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Default: held out of the text.")
    ] = None,
    out: training.Out = None,
    overwrite: training.Overwrite = False,
    init_from: training.InitFrom = None,
    config: training.File = None,
    assignments: training.Assignments = None,
    json: options.Json = False,
) -> None:
    """Train a classifier. It tunes itself.

    \b
      nce-lm classifier train reviews.csv --field text --label stars
    """
    from nce_lm.classifier.trainer import train_classifier

    folders = {"out": out, "overwrite": overwrite, "init_from": init_from, "valid": valid}
    report = train_classifier(
        training.job_of(call, CLASSIFIER, text, config, assignments, **folders)
    )
    print_result(report, json, summary(report))


@command(f"--label {READING} --threads", CLASSIFIER_OPTIONS)
def evaluate(
    call: Call,
    text: Labelled,
    model: options.Model = None,
    keeps_learnt: Annotated[
        bool, Option("--no-leave-out", help="Also measure the texts that it was trained on.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Measure a classifier, and show what it confuses.

    \b
      nce-lm classifier eval -m runs/topics test.txt
    """
    sources = find_sources(text)
    labeller = find_labeller(model)
    figures = evaluation.evaluate(labeller, sources, call.config, call.threads, not keeps_learnt)
    lines = [table({"": figures}) if figures["examples"] else "There is no new text to measure."]
    if figures["confusions"]:
        lines.append("\nMost often confused")
    for confusion in figures["confusions"]:
        row = "{examples:>7,}  {label} taken for {predicted}".format_map(confusion)
        lines.append(printable(row))
    print_result(figures, json, "\n".join(lines))


@command(f"{READING} --threads", streams=True)
def predict(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    top: Annotated[int, Option(metavar="N", min=1, help="How many labels. Default: 1.")] = 1,
    json: options.Json = False,
) -> None:
    """Print each line's label and its probability.

    \b
      echo bonjour à tous | nce-lm classifier predict -m lid.176.ftz --top 2
    """
    sources, labeller = find_sources(text or ["-"]), find_labeller(model)
    begin_reading(sources)
    for lines in Labelling(sources, call.config.input, False, labeller, call.threads).predictions(
        top, json
    ):
        write_out(lines)


def summary(report: dict[str, Any]) -> str:
    text = (
        f"{report['labels']:,} labels in {printable(report['run'])}, learnt from "
        f"{report['examples']:,} examples in {units.duration(report['seconds'])}"
    )
    return f"{text}\n\n{table({'held out': report['valid']})}" if report["valid"] else text


def export_summary(facts: dict[str, Any]) -> str:
    """Return what `export` prints for a classifier: the file, and what it has cost."""
    parts = [
        f"Wrote {printable(facts['path'])}: {units.size(facts['bytes'])}, with "
        f"{facts['features']:,} of {facts['features_before']:,} features"
    ]
    if facts["before"]:
        parts.append(table({"before": facts["before"], "after": facts["after"]}))
    elif facts["labels_changed"] is not None:
        parts.append(
            f"It changes the label of {facts['labels_changed']:.1%} of the examples that the run "
            "has kept. Add --valid to measure it on new text."
        )
    elif facts["features"] < facts["features_before"]:
        parts.append("To see what that costs, add --valid, or export the run and not its export.")
    return "\n\n".join(parts)


def table(columns: dict[str, Any]) -> str:
    return figures_table(_ROWS, columns)

"""`nce-lm classifier train`, `eval` and `predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nce_lm.api.loading import open_classifier
from nce_lm.base import units
from nce_lm.base.errors import ConfigError
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.commands import train as training
from nce_lm.cli.output import print_result, write_out
from nce_lm.cli.settings import CLASSIFIER_OPTIONS, READING
from nce_lm.cli.streams import check_before_reading
from nce_lm.cli.tables import classifier_table
from nce_lm.config.descriptions import describe_answers
from nce_lm.config.kinds import CLASSIFIER
from nce_lm.io.files import find_sources
from nce_lm.pipelines.labelling import ClassifierPipeline

Labelled = Annotated[list[str], Argument(help="Lines of `__label__NAME text`, or records.")]


@command(
    f"--label --score --epochs --time --seed --dim --objective --noise-samples {READING} --threads",
    CLASSIFIER_OPTIONS,
)
def train(
    call: Call,
    text: Labelled,
    valid: Annotated[
        str | None,
        Option(metavar="FILE", help="Validation examples. Default: some of TEXT is held out."),
    ] = None,
    out: training.Out = None,
    overwrite: training.Overwrite = False,
    init_from: Annotated[
        Path | None,
        Option(
            metavar="PATH",
            parser=options.path,
            help="A classifier to train further, or embeddings, which help with few examples.",
        ),
    ] = None,
    config: training.ConfigFile = None,
    assignments: training.Assignments = None,
    json: options.Json = False,
) -> None:
    """Train and tune a classifier, or a scorer that predicts ratings.

    \b
      nce-lm classifier train reviews.csv --field text --label stars
    """
    report = training.run_training(
        call,
        CLASSIFIER,
        text,
        config,
        assignments,
        valid=valid,
        out=out,
        overwrite=overwrite,
        init_from=init_from,
    )
    print_result(report, json, summarise_training(report))


def summarise_training(report: dict[str, Any]) -> str:
    """Say what a classifier has learnt from, and how well it does on any held-out examples."""
    answers = describe_answers(report["labels"], report.get("score_range"))
    text = (
        f"{answers.capitalize()} in {escape_unprintable(report['run'])}, learnt from "
        f"{report['examples']:,} examples in {units.format_duration(report['seconds'])}"
    )
    if report.get("uses_embeddings"):
        text += "\nIt uses the embeddings that it was given, and holds a copy of them."
    if report["valid"]:
        text += "\n\n" + classifier_table({"held out": report["valid"]})
    return text


@command(f"--label --score {READING} --threads", CLASSIFIER_OPTIONS)
def evaluate(
    call: Call,
    text: Labelled,
    model: options.Model = None,
    no_leave_out: Annotated[
        bool, Option("--no-leave-out", help="Include texts that the model was trained on.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Measure a classifier, and show what it confuses.

    \b
      nce-lm classifier eval -m runs/topics test.txt
    """
    from nce_lm.api.classifier import evaluate_sources, load_classifier

    sources = find_sources(text)
    classifier = load_classifier(model, threads=call.threads)
    figures = evaluate_sources(classifier, sources, call.config, leave_out=not no_leave_out)
    print_result(figures, json, _summarise_evaluation(figures))


def _summarise_evaluation(figures: dict[str, Any]) -> str:
    if figures["examples"]:
        lines = [classifier_table({"": figures})]
    else:
        lines = ["There is no new text to measure."]
    confusions = figures.get("confusions", [])
    if confusions:
        lines += ["", "Most often confused"]
    for confusion in confusions:
        line = "{examples:>7,}  {label} taken for {predicted}".format_map(confusion)
        lines.append(escape_unprintable(line))
    return "\n".join(lines)


@command(f"{READING} --threads", streams_results=True)
def predict(
    call: Call,
    text: options.Texts = None,
    model: options.Model = None,
    top: Annotated[int, Option(metavar="N", min=1, help="How many labels to print.")] = 1,
    explain: Annotated[
        bool, Option("--explain", help="Also print the words that weighed most.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Print each line's label and its probability, or its score.

    \b
      echo bonjour à tous | nce-lm classifier predict -m lid.176.ftz --top 2
    """
    sources = find_sources(text or ["-"])
    classifier = open_classifier(model)
    if classifier.is_scorer and top > 1:
        raise ConfigError(f"{classifier.path} is a scorer, which has no labels. Leave out --top.")
    check_before_reading(sources)
    pipeline = ClassifierPipeline(sources, call.config.input, classifier, call.threads)
    for lines in pipeline.predictions(top, json, explain):
        write_out(lines)

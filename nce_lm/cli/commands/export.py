"""`nce-lm export`, for a language model or a classifier."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nce_lm.api.exporting import FORMATS, ExportRequest, export_stored
from nce_lm.base import units
from nce_lm.base.errors import ConfigError
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_result
from nce_lm.cli.settings import CLASSIFIER_OPTIONS, READING
from nce_lm.cli.tables import classifier_table, evaluation_table
from nce_lm.config.values import parse_max_size
from nce_lm.io.files import find_sources

_REDACTION_NOTE = (
    "For privacy, the words and n-grams that only one training line has were left out, which\n"
    "usually raises the perplexity. To keep them, export the run with --keep-rare."
)


@command(
    f"--label --score {READING} --device --threads", CLASSIFIER_OPTIONS, folded="--label --score"
)
def export(
    call: Call,
    out: Annotated[
        Path,
        Option(metavar="FILE", parser=options.path, help="The file to write, such as news.ncelm."),
    ],
    model: options.Model = None,
    format: Annotated[
        str | None,
        options.one_of("--format", FORMATS, "The format, if the file's name does not imply it"),
    ] = None,
    order: Annotated[
        int | None, Option(metavar="N", help="The n-gram order of an ARPA file. Default: 3.")
    ] = None,
    max_size: Annotated[
        str | None, Option(metavar="100MB", help="Prune and compress the model to fit this size.")
    ] = None,
    valid: Annotated[
        str | None,
        Option(metavar="FILE", help="Text to measure the file on. Default: the held-out text."),
    ] = None,
    keep_rare: Annotated[
        bool,
        Option(
            "--keep-rare",
            help="Keep the words and n-grams that only one training line has. "
            "The model is better, but can "
            "reveal those lines.",
        ),
    ] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Save a model as one small file, or as ARPA.

    \b
      nce-lm export -m runs/news --max-size 100MB --out news.ncelm
    """
    request = ExportRequest(
        out,
        format=format,
        order=order,
        max_bytes=parse_max_size(max_size),
        valid=[] if valid is None else find_sources([valid]),
        keep_rare=keep_rare,
        overwrite=overwrite,
        config=call.config,
    )
    if out == Path("-"):
        raise ConfigError("a model must be a file, so --out cannot be -. Name one.")
    facts = export_stored(model, request)
    summary = _summarise(facts)
    if "ngrams" in facts and not keep_rare:
        summary += f"\n\n{_REDACTION_NOTE}"
    print_result(facts, json, summary)


def _summarise(facts: dict[str, Any]) -> str:
    """Say what was written, and what making it smaller has cost."""
    written = f"Wrote {escape_unprintable(facts['path'])}: {units.format_size(facts['bytes'])}"
    if "features" in facts:
        return written + _classifier_details(facts)
    if "order" in facts:
        return written + _arpa_details(facts)
    if facts["ngrams_before"]:
        written += f", with {facts['ngrams']:,} of {facts['ngrams_before']:,} n-grams"
    table = evaluation_table({"before": facts["before"], "after": facts["after"]})
    return f"{written}\n\n{table}"


def _arpa_details(facts: dict[str, Any]) -> str:
    counts = [f"{count:,} {n}-grams" for n, count in enumerate(facts["ngrams_by_order"], 1)]
    text = f", with {', '.join(counts)}"
    if facts["perplexity"]:
        text += f"\nPerplexity {facts['perplexity']:,.2f}, with unknown words as <unk>"
    if facts["perplexity_kneser_ney"]:
        text += (
            f"; Kneser-Ney smoothing of the same counts gives {facts['perplexity_kneser_ney']:,.2f}"
        )
    return text


def _classifier_details(facts: dict[str, Any]) -> str:
    paragraphs = [f", with {facts['features']:,} of {facts['features_before']:,} features"]
    if facts["before"]:
        paragraphs.append(classifier_table({"before": facts["before"], "after": facts["after"]}))
    elif facts["labels_changed"] is not None:
        paragraphs.append(
            f"It changes the label of {facts['labels_changed']:.1%} of the examples that the run "
            "has kept. Add --valid to measure it on new text."
        )
    elif facts["score_change"] is not None:
        paragraphs.append(
            "It moves the scores of the examples that the run has kept by "
            f"{facts['score_change']:.3g} on average. Add --valid to measure it on new text."
        )
    elif facts["features"] < facts["features_before"]:
        paragraphs.append(
            "To measure what that costs in accuracy, add --valid, or export from the run's folder."
        )
    return "\n\n".join(paragraphs)

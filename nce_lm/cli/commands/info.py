"""`nce-lm info`."""

import math
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nce_lm.base import units
from nce_lm.base.errors import ConfigError
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli import options
from nce_lm.cli.cards import make_card
from nce_lm.cli.command import Call, command
from nce_lm.cli.commands.classifier import summarise_training
from nce_lm.cli.commands.interpolate import summarise_mixture
from nce_lm.cli.commands.vectors import summarise_embeddings
from nce_lm.cli.output import print_result
from nce_lm.cli.tables import evaluation_table, held_out_columns
from nce_lm.config.descriptions import (
    describe_classifier,
    describe_embeddings,
    describe_model_and_loss,
)
from nce_lm.config.kinds import CLASSIFIER, LANGUAGE_MODEL, MIXTURE, TEXT_EMBEDDINGS, Kind
from nce_lm.config.schema import Config
from nce_lm.storage.locating import locate_model

if TYPE_CHECKING:
    from nce_lm.api.runs import Description

_MAX_LISTED_LABELS = 300
_LINE_WIDTH = 100
_MIN_SHOWN_REPEATS = 0.005  # A smaller fraction of repeated text would be shown as 0%.


@command("--device --threads")
def info(
    call: Call,
    run: Annotated[
        Path | None,
        Argument(parser=options.path, help="The model to describe. This is the same as giving -m."),
    ] = None,
    model: options.Model = None,
    verify: Annotated[
        bool, Option("--verify", help="Check all of the model's files against their checksums.")
    ] = False,
    card: Annotated[bool, Option("--card", help="Print a model card, in Markdown.")] = False,
    json: options.Json = False,
) -> None:
    """Show what a model is and how well it does.

    \b
      nce-lm info runs/news
    """
    from nce_lm.api.runs import describe_model

    if card and json:
        raise ConfigError("--card prints Markdown, and --json prints JSON. Give only one.")
    if run and model:
        raise ConfigError("the model is named both as an argument and by -m. Give only one.")
    if run:
        model = locate_model(run)
    description = describe_model(model, call.config.runtime, verify)
    text = make_card(description) if card else "\n\n".join(_paragraphs(description))
    print_result(description.facts, json, text)


def _paragraphs(description: "Description") -> list[str]:
    facts, stored = description.facts, description.stored
    if stored is None:
        return ["fastText's classifier", _list_labels(facts["label_names"])]
    with description.reading_facts():
        if stored.kind is MIXTURE:
            return [summarise_mixture(description)]
        if stored.kind is CLASSIFIER:
            labels = facts["label_names"]
            model = describe_classifier(stored.config, len(labels), facts.get("score_range"))
            return list(filter(None, [model, _list_labels(labels), summarise_training(facts)]))
        if stored.kind is TEXT_EMBEDDINGS:
            if not facts["finished"]:
                return [f"{escape_unprintable(facts['run'])} has unfinished text embeddings."]
            model = describe_embeddings(stored.config, facts["vocabulary_size"])
            return [escape_unprintable(model), summarise_embeddings(facts)]
        paragraphs = [_summarise_run(facts, stored.kind, stored.config)]
        evaluations = held_out_columns(facts)
        if evaluations:
            paragraphs.append(evaluation_table(evaluations))
        if "calibration" in facts:
            paragraphs.append(_log_z_errors(facts["calibration"], facts["default_log_z"]))
        return paragraphs


def _list_labels(labels: list[str]) -> str:
    text = ", ".join(labels[:_MAX_LISTED_LABELS])
    if len(labels) > _MAX_LISTED_LABELS:
        text += ", …"
    return textwrap.fill(escape_unprintable(text), _LINE_WIDTH)


def _summarise_run(facts: dict[str, Any], kind: Kind, config: Config) -> str:
    """Say what a language model or a set of word vectors is, and how it was trained."""
    model, loss = describe_model_and_loss(config, kind, facts.get("parameters", 0))
    lines = {
        "Run": facts["run"],
        "Corpus": _describe_corpus(facts),
        "Text": _describe_text(facts, kind, config),
        "Model": model,
        "Loss": loss,
        "Trained": _describe_training(facts),
    }
    return "\n".join(f"{label:<9}{escape_unprintable(line)}" for label, line in lines.items())


def _describe_corpus(facts: dict[str, Any]) -> str:
    text = f"{facts['corpus_tokens']:,} tokens"
    if facts["sources"]:
        text += f" from {facts['sources']}"
    repeats = facts.get("repeats") or 0
    if repeats >= _MIN_SHOWN_REPEATS:
        text += f", {repeats:.0%} of which was repeats"
    return text


def _describe_text(facts: dict[str, Any], kind: Kind, config: Config) -> str:
    phrases = [f"{config.text.tokenizer} tokens"]
    if config.text.lowercase:
        phrases.append("lower-cased")
    phrases.append(f"a vocabulary of {facts['vocabulary_size']:,}")
    if kind is LANGUAGE_MODEL:
        phrases.append(f"{config.model.context} context")
    return ", ".join(phrases)


def _describe_training(facts: dict[str, Any]) -> str:
    if not facts["finished"]:
        return "unfinished; this is its best checkpoint so far"
    return (
        f"{facts['tokens_trained']:,} tokens in {units.format_duration(facts['seconds'])} "
        f"on {facts['device']}, {facts['precision']}"
    )


def _log_z_errors(calibration: dict[str, Any], default_method: str) -> str:
    """Return a table of how far off each `--log-z` method was on the held-out text."""
    # The mean and the standard deviation of each method's error in ln Z, in nats.
    errors = {
        "exact": (0, 0),
        "shortlist": (calibration["shortlist_error_mean"], calibration["shortlist_error_sd"]),
        "learnt": (calibration["learnt_error_mean"], calibration["learnt_error_sd"]),
        "mean": (0, calibration["log_z_sd"]),
    }
    lines = [
        f"The error on {calibration['tokens']:,} held-out tokens",
        f"{'--log-z':<13}{'in perplexity':>14}{'in a token (sd)':>18}",
    ]
    for method, (bias, deviation) in errors.items():
        if bias is None:  # The model has no ln Z head.
            continue
        note = "  the default" if method == default_method else ""
        # A bias of b nats multiplies the perplexity by exp(b).
        lines.append(f"{method:<13}{math.expm1(bias):>+14.2%}{deviation:>13.3f} nats{note}")
    line_deviation = calibration["learnt_line_error_sd"]
    if line_deviation is not None:
        off_by = math.expm1(line_deviation)
        lines.append(f"With learnt, a line's perplexity is off by {off_by:.1%} (sd).")
    return "\n".join(lines)

import math
from typing import Any

import typer

from nce_lm import units
from nce_lm.cli import options
from nce_lm.cli.results import evaluation_table, print_result
from nce_lm.cli.terminal import printable, reporting
from nce_lm.config.descriptions import (
    describe_loss,
    describe_network,
    describe_vector_loss,
    describe_vectors,
)
from nce_lm.config.kinds import WORD_VECTORS
from nce_lm.config.schema import Config
from nce_lm.runs.folder import RunFolder
from nce_lm.runs.locating import find_run


def command(
    invocation: typer.Context,
    model: options.Model = None,
    device: options.Device = None,
    threads: options.Threads = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Show what a model is and how well it does.

    \b
      nce-lm info -m runs/news
    """
    with reporting(quiet):
        settings = options.settings(invocation.params)
        run = find_run(model, None)
        if run.read_manifest()["kind"] == WORD_VECTORS.name:
            _show_vectors(run, json)
            return
        from nce_lm.scoring.stored_run import StoredRun

        stored = StoredRun(run, settings.runtime)
        facts = stored.describe()
        with run.reading(run.report):
            config = stored.trained.config
            network = describe_network(config.model, facts["parameters"])
            context = f", {config.model.context} context"
            parts = [_summary(facts, config, context, network, describe_loss(config))]
            if evaluations := {name: facts[name] for name in ("valid", "test") if facts[name]}:
                parts.append(evaluation_table(evaluations))
            parts.append(_errors(facts["calibration"], facts["default_log_z"]))
        print_result(facts, json, "\n\n".join(parts))


def _show_vectors(run: RunFolder, as_json: bool) -> None:
    from nce_lm.runs.setup import read_setup

    setup = read_setup(run)
    facts, config = setup.describe(run), setup.config
    with run.reading(run.report):
        summary = _summary(
            facts, config, "", describe_vectors(config), describe_vector_loss(config)
        )
    print_result(facts, as_json, summary)


def _summary(facts: dict[str, Any], config: Config, context: str, model: str, loss: str) -> str:
    trained = "unfinished; this is its best checkpoint so far"
    if facts["finished"]:
        trained = (
            f"{facts['tokens_trained']:,} tokens in "
            f"{units.duration(facts['seconds'])} on {facts['device']}, {facts['precision']}"
        )
    source = f" from {facts['sources']}" if facts["sources"] else ""
    case = ", lower-cased" if config.text.lowercase else ""
    lines = {
        "Run": facts["run"],
        "Corpus": f"{facts['corpus_tokens']:,} tokens{source}",
        "Text": f"{config.text.tokenizer} tokens{case}, a vocabulary of "
        f"{facts['vocabulary_size']:,}{context}",
        "Model": model,
        "Loss": loss,
        "Trained": trained,
    }
    return "\n".join(f"{label:<9}{printable(line)}" for label, line in lines.items())


def _errors(measured: dict[str, Any], default: str) -> str:
    errors = {
        "exact": (0, 0),
        "shortlist": (measured["shortlist_error_mean"], measured["shortlist_error_sd"]),
        "mean": (0, measured["log_z_sd"]),
    }
    rows = [
        f"The softmax's error on {measured['tokens']:,} held-out tokens",
        f"{'--log-z':<13}{'in perplexity':>14}{'in a token (sd)':>18}",
    ]
    for name, (bias, deviation) in errors.items():
        note = "  the default" if name == default else ""
        rows.append(f"{name:<13}{math.expm1(bias):>+14.2%}{deviation:>13.3f} nats{note}")
    return "\n".join(rows)

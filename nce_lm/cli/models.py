"""`eval`, `generate`, `info` and `plot`."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from nce_lm import units
from nce_lm.cli import options
from nce_lm.cli.terminal import evaluation_table, print_result, reporting, write_out
from nce_lm.config.kinds import (
    WORD_VECTORS,
    describe_loss,
    describe_network,
    describe_vector_loss,
    describe_vectors,
)
from nce_lm.config.schema import Config, Sampling
from nce_lm.errors import ConfigError, log, needing_extra, printable
from nce_lm.run import REPORT, SPLITS, Run, find_run
from nce_lm.system import ALONE, Place, find_place
from nce_lm.text.sources import find_sources

if TYPE_CHECKING:
    from nce_lm.engine.scoring import Engine


def evaluate(
    invocation: typer.Context,
    text: Annotated[
        list[str] | None,
        Argument(help="Files, folders or -. Default: the held-out text."),
    ] = None,
    model: options.Model = None,
    context: options.Context = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    field: options.Field = None,
    no_oov_penalty: options.NoOovPenalty = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure a model's exact perplexity.

    \b
      nce-lm eval -m runs/news test.txt
    """
    with reporting(quiet, ranked=True) as progress:
        settings = options.settings(invocation.params)
        sources = find_sources(text or ())
        run, place = find_run(model), find_place()
        if place.ranks > 1 and not all(source.is_file for source in sources):
            raise ConfigError("every rank reads the text, so it cannot be a pipe. Name a file.")
        if not sources and _has_piped_input():
            log.warning("evaluating the held-out text. To read standard input: nce-lm eval -")
        from nce_lm.engine.evaluation import evaluate

        chosen_context = settings.model.context if context else None
        with _loaded(run, settings, place) as engine:
            evaluation = asdict(evaluate(engine, sources, settings, chosen_context, progress))
        if place.rank == 0:
            print_result(evaluation, json, evaluation_table({"": evaluation}))


def generate(
    invocation: typer.Context,
    prompt: Annotated[str, Argument(help="How each line begins.", show_default=False)] = "",
    model: options.Model = None,
    count: Annotated[int, Option("--count", "-n", metavar="N", help="How many lines.")] = 1,
    temperature: Annotated[
        float, Option(metavar="T", help="Lower is safer; 0 takes the likeliest word.")
    ] = Sampling.temperature,
    top_p: Annotated[
        float, Option(metavar="P", help="Draw from the likeliest words, with this much mass.")
    ] = Sampling.top_p,
    max_tokens: Annotated[int, Option(metavar="N", help="To add to a line.")] = Sampling.max_tokens,
    no_unk: Annotated[bool, Option("--no-unk", help="Never draw the unknown word.")] = False,
    sampling_seed: Annotated[
        int | None, Option("--seed", metavar="N", help="Default: a new one each time.")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    quiet: options.Quiet = False,
) -> None:
    """Sample lines of text.

    \b
      nce-lm generate -m runs/news --count 5 "the bank said"
    """
    with reporting(quiet, streams=True) as progress:
        settings = options.settings(invocation.params)
        sampling = Sampling(count, temperature, top_p, max_tokens, sampling_seed, no_unk)
        run = find_run(model)
        from nce_lm.engine.sampling import generate

        with _loaded(run, settings) as engine, progress.task("Generating", count) as update:
            for done, line in enumerate(generate(engine, prompt, sampling), 1):
                write_out(f"{line}\n".encode())
                update(done)


def info(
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
        if run.kind is WORD_VECTORS:
            facts = run.describe()
        else:
            with _loaded(run, settings) as engine:
                facts = engine.describe()
        with run.reading(REPORT):
            parts = [_summary(facts, run)]
            if evaluations := {name: facts[name] for name in SPLITS if facts.get(name)}:
                parts.append(evaluation_table(evaluations))
            if "calibration" in facts:
                parts.append(_errors(facts["calibration"], facts["default_log_z"]))
        print_result(facts, json, "\n\n".join(parts))


def plot(
    runs: Annotated[
        list[Path] | None,
        Argument(metavar="[RUN]...", parser=options.path, help="Default: the latest run."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="FILE", parser=options.path, help="A .png or an .svg.")
    ] = Path("curves.png"),
    x: Annotated[
        str | None, options.one_of("--x", ("seconds", "tokens"), "The first is the default")
    ] = None,
    quiet: options.Quiet = False,
) -> None:
    """Draw learning curves, even of a run in progress.

    \b
      nce-lm plot runs/small runs/large --x tokens --out curves.svg
    """
    with reporting(quiet):
        with needing_extra("plot", "matplotlib", "`nce-lm plot`"):
            from nce_lm.charts import plot
        plot(runs or (), x or "seconds", out)


@contextmanager
def _loaded(run: Run, settings: Config, place: Place = ALONE) -> Iterator["Engine"]:
    from nce_lm.engine.scoring import Engine
    from nce_lm.nn.device import running

    with running(settings.runtime, place) as runtime:
        yield Engine.load(run, runtime)


def _has_piped_input() -> bool:
    with suppress(OSError):
        mode = os.fstat(0).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def _summary(facts: dict[str, Any], run: Run) -> str:
    config, context = run.config, ""
    if run.kind is WORD_VECTORS:
        model, loss = describe_vectors(config), describe_vector_loss(config)
    else:
        model, loss = describe_network(config.model, facts["parameters"]), describe_loss(config)
        context = f", {config.model.context} context"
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

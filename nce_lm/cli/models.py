"""`eval`, `generate`, `export`, `interpolate`, `info` and `plot`."""

import math
import os
import stat
import textwrap
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, log, needing_extra, printable
from nce_lm.base.names import CLASSIFIER_OPTIONS
from nce_lm.base.progress import task
from nce_lm.base.system import find_place
from nce_lm.classifier import export as classifier_export
from nce_lm.classifier.loading import labeller_at
from nce_lm.classifier.model import labeller_of
from nce_lm.cli import classifier, options
from nce_lm.cli.options import READING, SCORING, Call, command
from nce_lm.cli.terminal import evaluation_table, print_result, write_out
from nce_lm.config.kinds import (
    CLASSIFIER,
    LANGUAGE_MODEL,
    MIXTURE,
    WORD_VECTORS,
    describe,
    describe_classifier,
)
from nce_lm.config.schema import Sampling, size_limit
from nce_lm.io.files import find_sources
from nce_lm.lm.backends.loading import engines, for_quick_scoring
from nce_lm.lm.decoding.sampling import sample_lines
from nce_lm.lm.export.formats import Format, exporter
from nce_lm.lm.fitting import interpolation
from nce_lm.lm.scoring import evaluation
from nce_lm.storage.finding import find_language_model, find_stored
from nce_lm.storage.layout import REPORT, SPLITS
from nce_lm.storage.run_folder import RunFolder
from nce_lm.storage.stored_model import StoredModel
from nce_lm.storage.verification import verify_files


@command(f"--context --no-memory {READING} {SCORING}", ranked=True)
def evaluate(
    call: Call,
    text: Annotated[
        list[str] | None, Argument(help="Files, folders or -. Default: the held-out text.")
    ] = None,
    model: options.Model = None,
    json: options.Json = False,
) -> None:
    """Measure a model's exact perplexity.

    \b
      nce-lm eval -m runs/news test.txt
    """
    sources = find_sources(text or ())
    run, place = find_language_model(model), find_place()
    if place.ranks > 1 and not all(source.is_file for source in sources):
        raise ConfigError("every rank reads the text, so it cannot be a pipe. Name a file.")
    if not sources and _has_piped_input():
        log.warning("evaluating the held-out text. To read standard input: nce-lm eval -")
    context = call.config.model.context if "model.context" in call.choices else None
    with engines([run], call.config.runtime, place) as (engine,):
        figures = asdict(evaluation.evaluate(engine, sources, call.config, context))
    if place.rank == 0:
        print_result(figures, json, evaluation_table({"" if sources else "held out": figures}))


@command("--device --precision --threads", streams=True)
def generate(
    call: Call,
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
    seed: Annotated[int | None, Option(metavar="N", help="Default: a new one each time.")] = None,
) -> None:
    """Sample lines of text.

    \b
      nce-lm generate -m runs/news --count 5 "the bank said"
    """
    sampling = Sampling(count, temperature, top_p, max_tokens, seed, no_unk)
    run = find_language_model(model)
    runtime = for_quick_scoring([run], call.config.runtime)
    with engines([run], runtime) as (engine,), task("Generating", count) as update:
        for done, line in enumerate(sample_lines(engine, prompt, sampling), 1):
            write_out(f"{line}\n".encode())
            update(done)


@command(f"--label {READING} --device --threads", CLASSIFIER_OPTIONS, folds="--label")
def export(
    call: Call,
    out: Annotated[Path, Option(metavar="FILE", parser=options.path, help="Such as news.ncelm.")],
    model: options.Model = None,
    format: Annotated[
        str | None, options.one_of("--format", get_args(Format), "By default, as it is named")
    ] = None,
    order: Annotated[int | None, Option(metavar="N", help="Of an ARPA file. Default: 3.")] = None,
    max_size: Annotated[
        str | None, Option(metavar="100MB", help="Prune and compress it to fit.")
    ] = None,
    valid: Annotated[
        str | None, Option(metavar="FILE", help="To judge it by. Default: the held-out text.")
    ] = None,
    keep_rare: Annotated[
        bool, Option("--keep-rare", help="Also the n-grams of single lines: it gives them away.")
    ] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Save a model as one small file, or as ARPA.

    \b
      nce-lm export -m runs/news --max-size 100MB --out news.ncelm
    """
    limit, sources = size_limit(max_size), find_sources([] if valid is None else [valid])
    if out == Path("-"):
        raise ConfigError("a model must be a file, so --out cannot be -. Name one.")
    if labeller := labeller_at(model):
        if format not in (None, "ncelm") or order or ".arpa" in out.suffixes:
            raise ConfigError(f"{model} is a classifier, and ARPA is for language models.")
        facts = classifier_export.export(
            labeller, out, limit, sources, call.config, keep_rare, overwrite
        )
        return print_result(facts, json, classifier.export_summary(facts))
    export = exporter(run := find_language_model(model), out, format, order, sources, overwrite)
    with engines([run], call.config.runtime) as (engine,):
        facts = export(engine, max_size=limit, keep_rare=keep_rare, reading=call.config.input)
    summary = f"Wrote {printable(facts['path'])}: {units.size(facts['bytes'])}"
    if "order" in facts:
        return print_result(facts, json, summary + _arpa(facts))
    if facts["ngrams_before"]:
        summary += f", with {facts['ngrams']:,} of {facts['ngrams_before']:,} n-grams"
    table = evaluation_table({name: facts[name] for name in ("before", "after")})
    return print_result(facts, json, f"{summary}\n\n{table}")


@command(f"{READING} --no-oov-penalty --device --threads")
def interpolate(
    call: Call,
    models: Annotated[
        list[Path], Argument(parser=options.path, help="Runs, exported, ARPA or KenLM files.")
    ],
    out: Annotated[Path, Option(metavar="DIR", parser=options.path, help="A new folder.")],
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Text of the domain, to fit the weights to.")
    ] = None,
    weights: Annotated[
        list[str] | None, Option(metavar="0.7,0.3", help="Or give them, one for each model.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Mix models into one, which every -m takes.

    \b
      nce-lm interpolate runs/web runs/legal --valid dev.txt --out runs/mixed
    """
    sources = find_sources([] if valid is None else [valid])
    given = options.numbers("--weights", weights)
    report = interpolation.interpolate(models, out, sources, given, call.config, overwrite)
    print_result(report, json, _mixture(report, RunFolder(out)))


@command("--device --threads")
def info(
    call: Call,
    model: options.Model = None,
    verify: Annotated[bool, Option("--verify", help="Check every byte of it.")] = False,
    json: options.Json = False,
) -> None:
    """Show what a model is and how well it does.

    \b
      nce-lm info -m runs/news
    """
    if (labeller := labeller_at(model)) and not labeller.run:
        facts: dict[str, Any] = {
            "kind": CLASSIFIER.name,
            "labels": len(labeller.labels),
            "label_names": labeller.labels,
        }
        return print_result(facts, json, f"fastText's classifier\n\n{_labels(labeller.labels)}")
    run = find_stored(model)
    if verify:
        verify_files(run)
        log.info(f"Checked {run.path}, and found no change.")
    if run.kind is CLASSIFIER:
        names = (labeller or labeller_of(run)).labels
        with run.reading(REPORT):
            facts = run.report | {"kind": run.kind.name, "run": str(run.path), "label_names": names}
            parts = [
                describe_classifier(run.config, len(names)),
                _labels(names),
                classifier.summary(facts),
            ]
        return print_result(facts, json, "\n\n".join(parts))
    if run.kind is WORD_VECTORS:
        facts = run.describe()
    else:
        with engines([run], for_quick_scoring([run], call.config.runtime)) as (engine,):
            facts = engine.describe()
    with run.reading(REPORT):
        if run.kind is MIXTURE:
            return print_result(facts, json, _mixture(facts, run))
        parts = [_summary(facts, run)]
        if evaluations := {name: facts[name] for name in SPLITS if facts.get(name)}:
            parts.append(evaluation_table(evaluations))
        if "calibration" in facts:
            parts.append(_errors(facts["calibration"], facts["default_log_z"]))
    return print_result(facts, json, "\n\n".join(parts))


@command()
def plot(
    call: Call,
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
    overwrite: options.Overwrite = False,
) -> None:
    """Draw learning curves, even of a run in progress.

    \b
      nce-lm plot runs/small runs/large --x tokens --out curves.svg
    """
    with needing_extra("plot", "matplotlib", "`nce-lm plot`"):
        from nce_lm.training.charts import plot
    plot(runs or (), x or "seconds", out, overwrite)


def _labels(names: list[str]) -> str:
    return textwrap.fill(printable(", ".join(names[:300]) + ", …" * (len(names) > 300)), 100)


def _has_piped_input() -> bool:
    with suppress(OSError):
        mode = os.fstat(0).st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)
    return False


def _summary(facts: dict[str, Any], run: StoredModel) -> str:
    config, (model, loss) = run.config, describe(run.config, run.kind, facts.get("parameters", 0))
    context = f", {config.model.context} context" if run.kind is LANGUAGE_MODEL else ""
    trained = "unfinished; this is its best checkpoint so far"
    if facts["finished"]:
        trained = (
            f"{facts['tokens_trained']:,} tokens in "
            f"{units.duration(facts['seconds'])} on {facts['device']}, {facts['precision']}"
        )
    source = f" from {facts['sources']}" if facts["sources"] else ""
    case = ", lower-cased" if config.text.lowercase else ""
    if (repeats := facts.get("repeats") or 0) >= 0.005:
        source += f", {repeats:.0%} of which was repeats"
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


def _arpa(facts: dict[str, Any]) -> str:
    counts = (f"{x:,} {n}-grams" for n, x in enumerate(facts["ngrams_by_order"], 1))
    text = f", with {', '.join(counts)}"
    if facts["perplexity"]:
        text += f"\nPerplexity {facts['perplexity']:,.2f}, with unknown words as <unk>"
    if facts["perplexity_kneser_ney"]:
        text += f"; unpruned Kneser-Ney gives {facts['perplexity_kneser_ney']:,.2f}"
    return text


def _mixture(report: dict[str, Any], run: StoredModel) -> str:
    rows = [f"{run.path} is a mixture, with a vocabulary of {report['vocabulary_size']:,}", ""]
    rows.append(f"weight{'perplexity':>12}  part")
    for index, part in enumerate(run.manifest["parts"]):
        alone = f"{report['perplexities'][index]:,.2f}" if report["valid"] else ""
        rows.append(f"{part['weight']:.4f}{alone:>12}  {part['source']}")
    table = f"\n\n{evaluation_table({'valid': report['valid']})}" if report["valid"] else ""
    return "\n".join(map(printable, rows)) + table


def _errors(measured: dict[str, Any], default: str) -> str:
    errors = {
        "exact": (0, 0),
        "shortlist": (measured["shortlist_error_mean"], measured["shortlist_error_sd"]),
        "learnt": (measured["learnt_error_mean"], measured["learnt_error_sd"]),
        "mean": (0, measured["log_z_sd"]),
    }
    rows = [
        f"The error on {measured['tokens']:,} held-out tokens",
        f"{'--log-z':<13}{'in perplexity':>14}{'in a token (sd)':>18}",
    ]
    for name, (bias, deviation) in errors.items():
        note = "  the default" if name == default else ""
        if bias is not None:
            rows.append(f"{name:<13}{math.expm1(bias):>+14.2%}{deviation:>13.3f} nats{note}")
    if (line := measured["learnt_line_error_sd"]) is not None:
        rows.append(f"With learnt, a line's perplexity is off by {math.expm1(line):.1%} (sd).")
    return "\n".join(rows)

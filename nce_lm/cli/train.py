import time as clock
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.results import evaluation_table, print_result
from nce_lm.cli.terminal import reporting
from nce_lm.config import loading
from nce_lm.runtime.place import find_place
from nce_lm.training.job import Job

Text = str | None
Count = int | None


def command(
    invocation: typer.Context,
    corpus: Annotated[list[str], Argument(help="Files, folders, or - for standard input.")],
    valid: Annotated[Text, Option(metavar="FILE", help="Default: held out of the corpus.")] = None,
    test: Annotated[Text, Option(metavar="FILE", help="Also evaluated at the end.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", parser=options.path, help="Default: new, under runs/.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out, or start it.")
    ] = False,
    init_from: Annotated[
        Path | None, Option(metavar="RUN", parser=options.path, help="Train that model further.")
    ] = None,
    epochs: Annotated[float | None, Option(metavar="N", help="Passes; may be a fraction.")] = None,
    time: Annotated[Text, Option(metavar="90s", help="Wall-clock limit: 90s, 15m, 2h.")] = None,
    arch: Annotated[Text, options.choice("arch", "The network")] = None,
    dim: Annotated[Count, Option(metavar="N", help="The network's width.")] = None,
    objective: Annotated[Text, options.choice("objective", "The loss")] = None,
    noise: Annotated[Text, options.choice("noise", "The noise")] = None,
    noise_samples: Annotated[
        Count, Option("--noise-samples", "-k", metavar="K", help="How many noise words.")
    ] = None,
    context: options.Context = None,
    tokenizer: Annotated[
        Text, Option(metavar="NAME", help="whitespace, words, char, bpe, FILE or hf:NAME.")
    ] = None,
    lowercase: Annotated[bool | None, Option("--lowercase", help="Ignore letter case.")] = None,
    min_count: Annotated[
        Count, Option(metavar="N", help="Rarer words are unknown. Default: 2.")
    ] = None,
    max_vocab: Annotated[Count, Option(metavar="N", help="The largest vocabulary.")] = None,
    vocab: Annotated[Text, Option(metavar="FILE", help="A fixed list of words.")] = None,
    unk: Annotated[Text, Option(metavar="TOKEN", help="How the text spells <unk>.")] = None,
    config: Annotated[Text, Option(metavar="NAME|FILE", help="A preset or a YAML file.")] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as model.dropout=0.2.")
    ] = None,
    seed: Annotated[Count, Option(metavar="N", help="Default: 0.")] = None,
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
    """Train a language model.

    What you leave out is fitted to the corpus, the device and the budget.

    \b
      nce-lm train news.txt.gz --valid dev.txt --time 2h --out runs/news
    """
    with reporting(quiet, ranked=True) as progress:
        choices = loading.choices(config, assignments or ()) | options.choices(invocation.params)
        place, started = find_place(), invocation.obj or clock.monotonic()
        job = Job(corpus, choices, valid, test, out, overwrite, resume, init_from, place, started)
        from nce_lm.training.language.trainer import train

        report = train(job, progress)
        if place.rank == 0:
            measured = {name: report[name] for name in ("valid", "test") if report[name]}
            print_result(report, json, evaluation_table(measured))

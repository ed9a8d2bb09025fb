from typing import Annotated

import typer
from typer import Option

from nce_lm.cli import options, training
from nce_lm.cli.results import evaluation_table, print_result
from nce_lm.cli.terminal import reporting
from nce_lm.cli.training import Count, Text


def command(
    invocation: typer.Context,
    corpus: training.Corpus,
    valid: Annotated[Text, Option(metavar="FILE", help="Default: held out of the corpus.")] = None,
    test: Annotated[Text, Option(metavar="FILE", help="Also evaluated at the end.")] = None,
    out: training.Out = None,
    overwrite: training.Overwrite = False,
    resume: training.Resume = False,
    init_from: training.InitFrom = None,
    epochs: training.Epochs = None,
    time: training.Time = None,
    arch: Annotated[Text, options.choice("arch", "The network")] = None,
    dim: Annotated[Count, Option(metavar="N", help="The network's width.")] = None,
    ngrams: Annotated[Count, Option(metavar="N", help="Order of the counts; 0 for none.")] = None,
    objective: Annotated[Text, options.choice("objective", "The loss")] = None,
    noise: Annotated[Text, options.choice("noise", "The noise")] = None,
    noise_samples: Annotated[
        Count, Option("--noise-samples", "-k", metavar="K", help="How many noise words.")
    ] = None,
    context: options.Context = None,
    tokenizer: Annotated[
        Text, Option(metavar="NAME", help="whitespace, words, char, bpe, FILE or hf:NAME.")
    ] = None,
    lowercase: training.Lowercase = None,
    min_count: Annotated[
        Count, Option(metavar="N", help="Rarer words are unknown. Default: 2.")
    ] = None,
    max_vocab: training.MaxVocab = None,
    vocab: training.Vocab = None,
    unk: training.Unk = None,
    config: training.Config = None,
    assignments: training.Assignments = None,
    seed: training.Seed = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    field: options.Field = None,
    no_oov_penalty: options.NoOovPenalty = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    tensorboard: training.TensorBoard = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a language model. What you leave out is fitted to the budget.

    \b
      nce-lm train news.txt.gz --valid dev.txt --time 2h --out runs/news
    """
    with reporting(quiet, ranked=True) as progress:
        job = training.job_of(invocation)
        from nce_lm.training.language.trainer import train

        report = train(job, progress)
        if job.place.rank == 0:
            measured = {name: report[name] for name in ("valid", "test") if report[name]}
            print_result(report, json, evaluation_table(measured))

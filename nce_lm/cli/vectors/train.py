from typing import Annotated

import typer
from typer import Option

from nce_lm import units
from nce_lm.cli import options, training
from nce_lm.cli.results import print_result
from nce_lm.cli.terminal import printable, reporting
from nce_lm.cli.training import Count, Text


def command(
    invocation: typer.Context,
    corpus: training.Corpus,
    out: training.Out = None,
    overwrite: training.Overwrite = False,
    resume: training.Resume = False,
    init_from: training.InitFrom = None,
    epochs: training.Epochs = None,
    time: training.Time = None,
    vector_arch: Annotated[Text, options.choice("vector_arch", "The model")] = None,
    dim: Annotated[Count, Option(metavar="N", help="Default: 100.")] = None,
    window: Annotated[Count, Option(metavar="N", help="Words on each side. Default: 5.")] = None,
    subsample: Annotated[
        float | None, Option(metavar="T", help="Thin out words more frequent than T; 0 for none.")
    ] = None,
    subwords: Annotated[
        Text, Option(metavar="3-6", help="Character n-grams, so that any word gets a vector.")
    ] = None,
    vector_objective: Annotated[Text, options.choice("vector_objective", "The loss")] = None,
    noise: Annotated[Text, Option(metavar="NAME", help="unigram, uniform or log-uniform.")] = None,
    noise_samples: Annotated[
        Count, Option("--noise-samples", "-k", metavar="K", help="For each pair. Default: 5.")
    ] = None,
    tokenizer: Annotated[
        Text, Option(metavar="NAME", help="words, whitespace, char, bpe, FILE or hf:NAME.")
    ] = None,
    lowercase: training.Lowercase = None,
    min_count: Annotated[
        Count, Option(metavar="N", help="Rarer words are left out. Default: 5.")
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
    device: options.Device = None,
    threads: options.Threads = None,
    tensorboard: training.TensorBoard = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train word vectors.

    \b
      nce-lm vectors train corpus.txt --lowercase --subwords 3-6
    """
    with reporting(quiet, ranked=True) as progress:
        job = training.job_of(invocation)
        from nce_lm.training.vectors.trainer import train

        report = train(job, progress)
        summary = (
            f"{report['vocabulary_size'] - 2:,} vectors in {printable(report['run'])}, "
            f"trained in {units.duration(report['seconds'])}"
        )
        print_result(report, json, summary)

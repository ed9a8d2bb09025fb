"""`train` and `vectors train`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from nce_lm import units
from nce_lm.cli import options
from nce_lm.cli.terminal import evaluation_table, print_result, reporting
from nce_lm.config.kinds import LANGUAGE_MODEL, WORD_VECTORS, Kind
from nce_lm.config.loading import presets
from nce_lm.config.schema import KEYS
from nce_lm.errors import printable
from nce_lm.system import find_place
from nce_lm.text.sources import find_sources

if TYPE_CHECKING:
    from nce_lm.training.job import Job

Text = str | None
Count = int | None


def _presets() -> list[str]:
    return list(presets())


def _keys() -> list[str]:
    return list(KEYS)


Corpus = Annotated[list[str], Argument(help="Files, folders, or - for standard input.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", parser=options.path, help="Default: new, under runs/.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, or start it.")]
InitFrom = Annotated[
    Path | None, Option(metavar="RUN", parser=options.path, help="Train that model further.")
]
Epochs = Annotated[float | None, Option(metavar="N", help="Passes; may be a fraction.")]
Time = Annotated[Text, Option(metavar="90s", help="Wall-clock limit: 90s, 15m, 2h.")]
Lowercase = Annotated[bool | None, Option("--lowercase", help="Ignore letter case.")]
MaxVocab = Annotated[Count, Option(metavar="N", help="The largest vocabulary.")]
Vocab = Annotated[Text, Option(metavar="FILE", help="A fixed list of words.")]
Unk = Annotated[Text, Option(metavar="TOKEN", help="How the text spells <unk>.")]
Config = Annotated[
    Text, Option(metavar="NAME|FILE", help="A preset or a YAML file.", autocompletion=_presets)
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Such as noise.power=0.75.", autocompletion=_keys),
]
TensorBoard = Annotated[bool | None, Option("--tensorboard", help="Also log for TensorBoard.")]
Seed = Annotated[Count, Option(metavar="N", help="Default: 0.")]


def language_model(
    invocation: typer.Context,
    corpus: Corpus,
    valid: Annotated[Text, Option(metavar="FILE", help="Default: held out of the corpus.")] = None,
    test: Annotated[Text, Option(metavar="FILE", help="Also evaluated at the end.")] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    init_from: InitFrom = None,
    epochs: Epochs = None,
    time: Time = None,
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
    lowercase: Lowercase = None,
    min_count: Annotated[
        Count, Option(metavar="N", help="Rarer words are unknown. Default: 2.")
    ] = None,
    max_vocab: MaxVocab = None,
    vocab: Vocab = None,
    unk: Unk = None,
    config: Config = None,
    assignments: Assignments = None,
    seed: Seed = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    field: options.Field = None,
    no_oov_penalty: options.NoOovPenalty = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    tensorboard: TensorBoard = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a language model. What you leave out is fitted to the budget.

    \b
      nce-lm train news.txt.gz --valid dev.txt --time 2h --out runs/news
    """
    with reporting(quiet, ranked=True) as progress:
        job = _job_of(invocation, LANGUAGE_MODEL)
        from nce_lm.training.language import train

        report = train(job, progress)
        if job.place.rank == 0:
            measured = {name: report[name] for name in ("valid", "test") if report[name]}
            print_result(report, json, evaluation_table(measured))


def word_vectors(
    invocation: typer.Context,
    corpus: Corpus,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    init_from: InitFrom = None,
    epochs: Epochs = None,
    time: Time = None,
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
    lowercase: Lowercase = None,
    min_count: Annotated[
        Count, Option(metavar="N", help="Rarer words are left out. Default: 5.")
    ] = None,
    max_vocab: MaxVocab = None,
    vocab: Vocab = None,
    unk: Unk = None,
    config: Config = None,
    assignments: Assignments = None,
    seed: Seed = None,
    encoding: options.Encoding = None,
    errors: options.Errors = None,
    field: options.Field = None,
    device: options.Device = None,
    threads: options.Threads = None,
    tensorboard: TensorBoard = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train word vectors.

    \b
      nce-lm vectors train corpus.txt --lowercase --subwords 3-6
    """
    with reporting(quiet, ranked=True) as progress:
        job = _job_of(invocation, WORD_VECTORS)
        from nce_lm.vectors.trainer import train_vectors

        report = train_vectors(job, progress)
        summary = (
            f"{report['vocabulary_size'] - 2:,} vectors in {printable(report['run'])}, "
            f"trained in {units.duration(report['seconds'])}"
        )
        print_result(report, json, summary)


def _job_of(invocation: typer.Context, kind: Kind) -> "Job":
    from nce_lm.training.job import Job, read_choices

    given = invocation.params
    choices = read_choices(given["config"]) | options.assigned(given["assignments"] or ())
    choices |= options.choices(given)
    keys = "valid", "test", "out", "overwrite", "resume", "init_from"
    named = {key: given[key] for key in keys if key in given}
    place, started = find_place(), invocation.obj or time.monotonic()
    return Job(kind, find_sources(given["corpus"]), choices, **named, place=place, started=started)

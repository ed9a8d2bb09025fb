"""`train` and `vectors train`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, printable
from nce_lm.base.names import VECTOR_OPTIONS
from nce_lm.base.system import find_place
from nce_lm.cli import options
from nce_lm.cli.options import READING, SCORING, Call, command
from nce_lm.cli.terminal import evaluation_table, print_result
from nce_lm.config.kinds import LANGUAGE_MODEL, WORD_VECTORS, Kind
from nce_lm.config.loading import presets
from nce_lm.config.schema import KEYS, checked
from nce_lm.io.files import find_sources
from nce_lm.storage.layout import SPLITS

if TYPE_CHECKING:
    from nce_lm.training.job import Job

_BUDGET = "--epochs --time --seed --tensorboard"
_TEXT = f"--tokenizer --lowercase --min-count --max-vocab --vocab --unk {READING}"
_MODEL = "--arch --dim --objective --noise --noise-samples"

Text = str | None
Corpus = Annotated[list[str], Argument(help="Files, folders, or - for standard input.")]
Out = Annotated[
    Path | None, Option(metavar="DIR", parser=options.path, help="Default: new, under runs/.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, or start it.")]
InitFrom = Annotated[
    Path | None, Option(metavar="PATH", parser=options.path, help="Train that model further.")
]
File = Annotated[
    Text,
    Option(
        metavar="NAME|FILE", help="A preset or a YAML file.", autocompletion=lambda: [*presets()]
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Such as noise.power=0.75.",
        autocompletion=lambda: [*KEYS],
    ),
]


@command(
    f"{_BUDGET} {_MODEL} --ngrams --no-memory --context --reverse {_TEXT} {SCORING}", ranked=True
)
def language_model(
    call: Call,
    corpus: Corpus,
    valid: Annotated[Text, Option(metavar="FILE", help="Default: held out of the corpus.")] = None,
    test: Annotated[Text, Option(metavar="FILE", help="Also evaluated at the end.")] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    init_from: InitFrom = None,
    add_words: Annotated[
        bool, Option("--add-words", help="With --init-from: learn the corpus's new words too.")
    ] = False,
    config: File = None,
    assignments: Assignments = None,
    json: options.Json = False,
) -> None:
    """Train a language model. What you leave out is fitted to the budget.

    \b
      nce-lm train news.txt.gz --valid dev.txt --time 2h --out runs/news
    """
    folders = {"out": out, "overwrite": overwrite, "resume": resume, "init_from": init_from}
    more = {"valid": valid, "test": test, "add_words": add_words}
    job = job_of(call, LANGUAGE_MODEL, corpus, config, assignments, **folders, **more)
    from nce_lm.lm.training.trainer import train

    report = train(job)
    if job.place.rank == 0:
        text = evaluation_table({x: report[x] for x in SPLITS if report[x]})
        if old := report.get("old_valid"):
            figures = (f"{old[x]['perplexity']:,.2f} {x}" for x in ("before", "after"))
            text += f"\n\nPerplexity on the old model's held-out text: {', '.join(figures)}"
        print_result(report, json, text)


@command(
    f"{_BUDGET} {_MODEL} --window --subsample --subwords --phrases {_TEXT} --device --threads",
    VECTOR_OPTIONS,
    ranked=True,
    folds="--window",
)
def word_vectors(
    call: Call,
    corpus: Corpus,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    init_from: InitFrom = None,
    config: File = None,
    assignments: Assignments = None,
    json: options.Json = False,
) -> None:
    """Train word vectors.

    \b
      nce-lm vectors train corpus.txt --lowercase --subwords 3-6
    """
    folders = {"out": out, "overwrite": overwrite, "resume": resume, "init_from": init_from}
    job = job_of(call, WORD_VECTORS, corpus, config, assignments, **folders)
    from nce_lm.vectors.trainer import train_vectors

    report = train_vectors(job)
    summary = (
        f"{report['vocabulary_size'] - 2:,} vectors in {printable(report['run'])}, "
        f"trained in {units.duration(report['seconds'])}"
    )
    print_result(report, json, summary)


def assigned(assignments: Iterable[str]) -> dict[str, object]:
    """The settings that `--set` gives."""
    chosen: dict[str, object] = {}
    for assignment in assignments:
        key, equals, value = map(str.strip, assignment.partition("="))
        if not equals:
            raise ConfigError(f"--set {assignment}: write it as section.key=value.")
        setting = checked({key: None if value in ("", "null") else value}, "--set")
        is_changed = key in chosen and chosen[key] != setting[key]
        if is_changed and key in options.KEYS_OF_INPUTS:
            raise options.repeated_option_error(f"--set {key}", chosen[key], setting[key])
        chosen |= setting
    return chosen


def job_of(
    call: Call,
    kind: Kind,
    corpus: list[str],
    config: Text,
    assignments: list[str] | None,
    **more: Any,
) -> "Job":
    """`more` is the rest of a Job's fields."""
    from nce_lm.training.job import Job, read_choices

    choices = read_choices(config) | assigned(assignments or ()) | call.choices
    job = Job(kind, [], choices, place=find_place(), started=call.started, **more)
    return replace(job, corpus=find_sources(corpus))  # mistakes in the usage come first

"""`nce-lm train`, and what it shares with `vectors train` and `classifier train`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nce_lm.base.errors import log
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_result
from nce_lm.cli.settings import READING, SCORING, parse_assignments
from nce_lm.cli.tables import evaluation_table, held_out_columns
from nce_lm.config.keys import KEYS
from nce_lm.config.kinds import LANGUAGE_MODEL, Kind
from nce_lm.config.loading import presets
from nce_lm.devices.ranks import read_rank_info

BUDGET = "--epochs --time --seed --tensorboard"
TEXT = f"--tokenizer --lowercase --min-count --max-vocab --vocab --unk {READING}"
MODEL = "--arch --dim --objective --noise --noise-samples"

Corpus = Annotated[list[str], Argument(help="Files, folders, or - for standard input.")]
Out = Annotated[
    Path | None,
    Option(
        metavar="DIR", parser=options.path, help="The run folder. Default: a new one under runs/."
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in --out.")]
Resume = Annotated[
    bool, Option("--resume", help="Continue the run in --out, or start it if there is none.")
]
InitFrom = Annotated[
    Path | None,
    Option(
        metavar="PATH", parser=options.path, help="Start from this model, and train it further."
    ),
]
ConfigFile = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE",
        help="Take settings from a preset or a YAML file.",
        autocompletion=lambda: list(presets()),
    ),
]
Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Give any setting by its key, as in model.dim=128.",
        autocompletion=lambda: list(KEYS),
    ),
]


@command(
    f"{BUDGET} {MODEL} --ngrams --no-memory --context --reverse {TEXT} {SCORING}",
    is_distributed=True,
)
def train(
    call: Call,
    corpus: Corpus,
    valid: Annotated[
        str | None,
        Option(metavar="FILE", help="Validation text. Default: part of the corpus is held out."),
    ] = None,
    test: Annotated[
        str | None, Option(metavar="FILE", help="Test text, which is evaluated once training ends.")
    ] = None,
    out: Out = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    init_from: InitFrom = None,
    add_words: Annotated[
        bool, Option("--add-words", help="With --init-from: learn the corpus's new words too.")
    ] = False,
    config: ConfigFile = None,
    assignments: Assignments = None,
    json: options.Json = False,
) -> None:
    """Train a language model. Its default settings adapt to the budget.

    \b
      nce-lm train news.txt.gz --valid dev.txt --time 2h --out runs/news
    """
    report = run_training(
        call,
        LANGUAGE_MODEL,
        corpus,
        config,
        assignments,
        valid=valid,
        test=test,
        out=out,
        overwrite=overwrite,
        resume=resume,
        init_from=init_from,
        add_words=add_words,
    )
    if read_rank_info().rank == 0:
        print_result(report, json, _summarise(report))


def run_training(
    call: Call,
    kind: Kind,
    corpus: list[str],
    config: str | None,
    assignments: list[str] | None,
    **job_fields: Any,
) -> dict[str, Any]:
    """Train a model of that kind, and return its report. The keywords are fields of the `Job`.

    An option overrides `--set`, which overrides `--config`.
    """
    from nce_lm.api.jobs import make_job, run_job

    settings = parse_assignments(assignments or ()) | call.settings
    rank_info = read_rank_info()
    job = make_job(
        kind, corpus, config, settings, rank_info=rank_info, started=call.started, **job_fields
    )
    is_private = rank_info.rank == 0 and None in job.made_from
    report = run_job(job)
    if is_private:
        log.info("Only you can read the run, as it was made from a pipe. Use chmod to share it.")
    return report


def _summarise(report: dict[str, Any]) -> str:
    table = evaluation_table(held_out_columns(report))
    old_valid = report.get("old_valid")
    if not old_valid:
        return table
    before = old_valid["before"]["perplexity"]
    after = old_valid["after"]["perplexity"]
    return (
        f"{table}\n\n"
        f"Perplexity on the old model's held-out text: {before:,.2f} before, {after:,.2f} after"
    )

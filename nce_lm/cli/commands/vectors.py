"""`nce-lm vectors train`, `export`, `eval` and `nearest`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.commands import train as training
from nce_lm.cli.help import ShortHelp
from nce_lm.cli.output import print_result, write_out
from nce_lm.cli.settings import VECTOR_OPTIONS
from nce_lm.config.kinds import WORD_VECTORS

# This repeats the API's list, since importing that would slow the start of every other command.
EXPORT_FORMATS = ("text", "binary", "glove", "projector", "fasttext")

_DECODING = "--encoding --errors"  # For the words in another tool's file.
_BINARY_FORMATS = ("binary", "fasttext")
_NUM_MARKS = 2  # A vocabulary includes </s> and <unk>, which get no vectors.

Vectors = Annotated[
    Path | None,
    Option(
        "--model",
        "-m",
        metavar="DIR|FILE",
        parser=options.path,
        help="A run, or a file of vectors. Default: the latest run.",
    ),
]


@command(
    f"{training.BUDGET} {training.MODEL} --window --subsample --subwords --phrases "
    f"{training.TEXT} --device --threads",
    VECTOR_OPTIONS,
    is_distributed=True,
    folded="--window",
)
def train(
    call: Call,
    corpus: training.Corpus,
    out: training.Out = None,
    overwrite: training.Overwrite = False,
    resume: training.Resume = False,
    init_from: training.InitFrom = None,
    config: training.ConfigFile = None,
    assignments: training.Assignments = None,
    json: options.Json = False,
) -> None:
    """Train word vectors.

    \b
      nce-lm vectors train corpus.txt --lowercase --subwords 3-6
    """
    report = training.run_training(
        call,
        WORD_VECTORS,
        corpus,
        config,
        assignments,
        out=out,
        overwrite=overwrite,
        resume=resume,
        init_from=init_from,
    )
    summary = (
        f"{report['vocabulary_size'] - _NUM_MARKS:,} vectors "
        f"in {escape_unprintable(report['run'])}, "
        f"trained in {units.format_duration(report['seconds'])}"
    )
    print_result(report, json, summary)


@command(_DECODING, streams_results=True)
def export(
    call: Call,
    model: Vectors = None,
    format: Annotated[str | None, options.one_of("--format", EXPORT_FORMATS, "The layout")] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            parser=options.path,
            help="Default: standard output. A folder for projector.",
        ),
    ] = None,
    words: Annotated[
        str | None, Option(metavar="FILE", help="Only these, one on each line.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a run's vectors for other tools.

    The default format is text, or binary if the name ends in .bin. One in .gz or .xz is compressed.

    \b
      nce-lm vectors export --format binary --out vectors.bin
    """
    from nce_lm.api.vectors import Selection, export_as_blocks, export_to_file

    selection = Selection(model, call.config.input, words)
    if out and out != Path("-"):
        export_to_file(selection, format, out, overwrite)
        return
    if format in _BINARY_FORMATS and sys.stdout and sys.stdout.isatty():
        raise ConfigError(f"--format {format} is not for a terminal. Name a file with --out.")
    for block in export_as_blocks(selection, format):
        write_out(block)


@command(_DECODING)
def evaluate(
    call: Call,
    sets: Annotated[list[str], Argument(help="Files of analogies, or of word pairs with scores.")],
    model: Vectors = None,
    json: options.Json = False,
) -> None:
    """Measure vectors on analogy and similarity sets.

    \b
      nce-lm vectors eval questions-words.txt wordsim353.tsv
    """
    from nce_lm.api.vectors import Selection, evaluate_on_sets

    for result in evaluate_on_sets(Selection(model, call.config.input), sets):
        print_result(result, json, _describe_result(result))


def _describe_result(result: dict[str, Any]) -> str:
    """Return the line for one set: of analogies if it has an accuracy, and otherwise of pairs."""
    measure, style = ("accuracy", ".1%") if "accuracy" in result else ("spearman", ".3f")
    figure = "none" if result[measure] is None else format(result[measure], style)
    coverage = f"{result['coverage']:4.0%} of {result['items']:<6,}"
    return f"{measure} {figure:>6}  on {coverage}  {escape_unprintable(result['set'])}"


@command(_DECODING)
def nearest(
    call: Call,
    words: Annotated[list[str], Argument(help="Words, or sums of words.")],
    model: Vectors = None,
    count: Annotated[int, Option("--count", "-n", metavar="N", min=1, help="Default: 10.")] = 10,
    json: options.Json = False,
) -> None:
    """Show the nearest words, by cosine.

    \b
      nce-lm vectors nearest paris
      nce-lm vectors nearest king - man + woman
    """
    from nce_lm.api.vectors import Selection, answer_queries

    answers = answer_queries(Selection(model, call.config.input), words, count)
    for answer in answers:
        if answer.error:
            continue
        lines = [f"{cosine:.3f}\t{word}" for word, cosine in answer.neighbours]
        if len(answers) > 1:
            lines = [answer.query, *lines, ""]
        neighbours = [{"word": word, "cosine": cosine} for word, cosine in answer.neighbours]
        print_result({"query": answer.query, "nearest": neighbours}, json, "\n".join(lines))
    errors = [answer.error for answer in answers if answer.error]
    if errors:
        raise NceLmError(" ".join(errors))


class SignedWords(ShortHelp):
    """A command that takes the -man of `king -man +woman` for a word, and not for `-m an`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A space in front hides a word from the option parser, and queries are split at spaces.
        hidden = [f" {argument}" if _is_subtracted(argument) else argument for argument in args]
        return super().parse_args(ctx, hidden)


def _is_subtracted(argument: str) -> bool:
    """Return whether the argument is a minus sign and a word, rather than one of the options."""
    if not argument.startswith("-"):
        return False
    # This is any long option, or the short options -h, -n and -m, which may follow -q.
    option = re.fullmatch(r"--.*|-q*(?:h|n\d*|m(?P<model>.*))?", argument)
    if not option:
        return True
    attached_model = option["model"]
    if not attached_model:
        return False
    is_path = "/" in attached_model or os.path.lexists(attached_model)
    return not is_path

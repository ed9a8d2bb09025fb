"""`nce-lm vectors train`, `embed`, `search`, `export`, `eval` and `nearest`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nce_lm.base import units
from nce_lm.base.errors import ConfigError, NceLmError
from nce_lm.base.strings import escape_unprintable
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.commands import train as training
from nce_lm.cli.help import ShortHelp
from nce_lm.cli.output import print_result, write_out
from nce_lm.cli.settings import READING, VECTOR_OPTIONS
from nce_lm.config.kinds import TEXT_EMBEDDINGS, WORD_VECTORS
from nce_lm.io.files import find_sources

if TYPE_CHECKING:
    from nce_lm.pipelines.searching import Match

# This repeats the API's list, since importing that would slow the start of every other command.
EXPORT_FORMATS = (
    "text",
    "binary",
    "glove",
    "projector",
    "fasttext",
    "model2vec",
    "sentence-transformers",
)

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
        help="A run, or vectors from another tool. Default: the latest run.",
    ),
]
Count = Annotated[int, Option("--count", "-n", metavar="N", min=1, help="How many to show.")]


@command(
    f"--teacher --paired-with {training.BUDGET} {training.MODEL} "
    f"--window --subsample --subwords --phrases "
    f"{training.TEXT} --device --threads",
    VECTOR_OPTIONS,
    is_distributed=True,
    folded="--window --arch --phrases --epochs",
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
    """Train word vectors or text embeddings.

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
    if report.get("kind") == TEXT_EMBEDDINGS.name:
        print_result(report, json, summarise_embeddings(report))
        return
    summary = (
        f"{report['vocabulary_size'] - _NUM_MARKS:,} vectors "
        f"in {escape_unprintable(report['run'])}, "
        f"trained in {units.format_duration(report['seconds'])}"
    )
    print_result(report, json, summary)


def summarise_embeddings(report: dict[str, Any]) -> str:
    """Say what text embeddings have learnt from, and how well they do on any held-out records."""
    has_teacher = bool(report["config"]["embeddings"]["teacher"])
    text = (
        f"Text embeddings in {escape_unprintable(report['run'])}, learnt from "
        f"{report['records_trained']:,} {'texts' if has_teacher else 'pairs'} "
        f"in {units.format_duration(report['seconds'])}"
    )
    if not report["valid"]:
        return text
    if has_teacher:
        figures = (
            "On {records:,} held-out texts, their cosines have a correlation of {agreement:.3f} "
            "with the teacher's."
        )
    else:
        figures = (
            "Of {records:,} held-out texts, {precision_at_1:.1%} are nearest to their own partner. "
            "Before training, {precision_at_1_before:.1%} were."
        )
    return f"{text}\n{figures.format_map(report['valid'])}"


@command(f"{READING} --threads", streams_results=True)
def embed(
    call: Call,
    text: options.Texts = None,
    model: Vectors = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            parser=options.path,
            help="The file to write. A .npy file gets a float32 matrix.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Print a unit vector for each line or record.

    \b
      nce-lm vectors embed -m runs/tickets tickets.txt --out tickets.npy
    """
    from nce_lm.api.embedding import Records, embed_as_lines, embed_to_file
    from nce_lm.cli.streams import check_before_reading

    records = Records(find_sources(text or ["-"]), call.config.input, call.threads)
    check_before_reading(records.sources)
    if out and out != Path("-"):
        embed_to_file(model, records, out, json, overwrite)
        return
    for lines in embed_as_lines(model, records, json):
        write_out(lines)


@command(f"{READING} --threads")
def search(
    call: Call,
    texts: Annotated[str, Option("--in", metavar="FILE", help="The lines or records to search.")],
    queries: Annotated[
        list[str] | None, Argument(help="Texts to look for. Default: standard input's lines.")
    ] = None,
    model: Vectors = None,
    count: Count = 10,
    json: options.Json = False,
) -> None:
    """Show the lines or records that are most like each query.

    \b
      nce-lm vectors search -m runs/tickets --in tickets.txt "card not here"
    """
    from nce_lm.api import embedding

    if texts == "-" and not queries:
        raise ConfigError("--in - reads standard input, so give the queries as arguments.")
    records = embedding.Records(find_sources([texts]), call.config.input, call.threads)
    is_one_query = len(queries or ()) == 1
    unanswered: list[str] = []
    for results in embedding.search(model, records, queries or None, count):
        for query, matches in results:
            lines = [_describe_match(match, len(records.sources) > 1) for match in matches]
            if not is_one_query:
                lines = [escape_unprintable(query), *lines, ""]
            if matches or not is_one_query:
                nearest = [match._asdict() for match in matches]
                print_result({"query": query, "nearest": nearest}, json, "\n".join(lines))
            if not matches:
                unanswered = unanswered or [query]
    if unanswered:
        raise NceLmError(
            f"nothing is like the query {unanswered[0]!r:.60}: it is blank, or the model knows "
            "none of its words."
        )


def _describe_match(match: "Match", shows_file: bool) -> str:
    place = f"{match.file}:{match.line}" if shows_file else str(match.line)
    return f"{match.cosine:.3f}\t{escape_unprintable(place)}\t{escape_unprintable(match.text)}"


@command(_DECODING, streams_results=True)
def export(
    call: Call,
    model: Vectors = None,
    format: Annotated[str | None, options.one_of("--format", EXPORT_FORMATS, "The format")] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            parser=options.path,
            help="The file to write, or a folder for a format that has several files. "
            "Default: standard output.",
        ),
    ] = None,
    words: Annotated[
        str | None,
        Option(metavar="FILE", help="Export only the words in this file, one on each line."),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a run's vectors for other tools.

    The default format is text, or binary if the name ends in .bin. A name that ends in .gz or .xz
    gives a compressed file.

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
    sets: Annotated[list[str], Argument(help="Files of analogies, or of pairs with scores.")],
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
    words: Annotated[list[str], Argument(help="Words, or sums and differences of words.")],
    model: Vectors = None,
    count: Count = 10,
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

"""`vectors export`, `eval` and `nearest`."""

import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nce_lm.base.errors import ConfigError, NceLmError, printable
from nce_lm.cli import options
from nce_lm.cli.options import Call, ShortHelp, command
from nce_lm.cli.terminal import print_result, write_out
from nce_lm.storage.finding import find_stored
from nce_lm.text.word_lists import read_entries
from nce_lm.vectors import sets as evaluation
from nce_lm.vectors import space, writers
from nce_lm.vectors.readers import open_vectors

_OF_FILE = "--encoding --errors"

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


@command(_OF_FILE, streams=True)
def export(
    call: Call,
    model: Vectors = None,
    layout: Annotated[str | None, options.one_of("--format", writers.LAYOUTS, "The layout")] = None,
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
    out = None if str(out) == "-" else out
    layout = writers.layout_for(out, layout)
    if not out and layout in ("binary", "fasttext") and sys.stdout and sys.stdout.isatty():
        raise ConfigError(f"--format {layout} is not for a terminal. Name a file with --out.")
    wanted = None if words is None else read_entries(words, "--words")
    model = model or find_stored(None).path
    vectors = open_vectors(model, call.config.input)
    vectors = writers.only(vectors, wanted, str(words)) if wanted else vectors
    if out:
        inputs = [model, Path(words)] if words else [model]
        writers.save(vectors, layout, out, inputs, overwrite)
        return
    for block in writers.encoded(vectors, layout):
        write_out(block)


@command(_OF_FILE)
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
    for result in evaluation.measure(partial(open_vectors, model, call.config.input), sets):
        print_result(result, json, f"{_row(result)}  {printable(result['set'])}")


class SignedWords(ShortHelp):
    """Takes the -man of `king -man +woman` for a word, and not for `-m an`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        def is_word(argument: str) -> bool:
            option = re.fullmatch(r"-q*(?:h|n\d*|m(.*))?|--.*", argument)
            is_option = option and ("/" in argument or os.path.lexists(option[1] or "."))
            return argument[:1] == "-" and not is_option

        return super().parse_args(ctx, [f" {x}" if is_word(x) else x for x in args])


@command(_OF_FILE)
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
    vectors = open_vectors(model, call.config.input)
    queries, unknown = space.parse_queries(words, vectors), []
    for query in queries:
        try:
            found = space.nearest(vectors, query, count)
        except NceLmError as error:  # the other queries still get their answers
            unknown.append(str(error))
            continue
        rows = [f"{cosine:.3f}\t{word}" for word, cosine in found]
        if len(queries) > 1:
            rows = [space.describe_query(query), *rows, ""]
        neighbours = [{"word": word, "cosine": cosine} for word, cosine in found]
        print_result(
            {"query": space.describe_query(query), "nearest": neighbours}, json, "\n".join(rows)
        )
    if unknown:
        raise NceLmError(" ".join(unknown))


def _row(result: dict[str, Any]) -> str:
    name, style = ("accuracy", "6.1%") if "accuracy" in result else ("spearman", "6.3f")
    figure = f"{'none':>6}" if result[name] is None else f"{result[name]:{style}}"
    return f"{name} {figure}  on {result['coverage']:4.0%} of {result['items']:<6,}"

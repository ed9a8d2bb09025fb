from typing import Annotated

from typer import Argument, Option

from nce_lm.cli import options
from nce_lm.cli.results import print_result
from nce_lm.cli.terminal import printable, reporting
from nce_lm.errors import NceLmError


def command(
    words: Annotated[list[str], Argument(help="Words, or sums of words.")],
    model: options.Vectors = None,
    count: Annotated[int, Option("--count", "-n", metavar="N", min=1, help="Default: 10.")] = 10,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Show the nearest words, by cosine.

    \b
      nce-lm vectors nearest paris
      nce-lm vectors nearest king - man + woman
    """
    with reporting(quiet):
        from nce_lm.vectors.neighbours import describe, nearest, parse_queries
        from nce_lm.vectors.stored import open_vectors

        vectors = open_vectors(model)
        queries, unknown = parse_queries(words, vectors), []
        for query in queries:
            try:
                found = nearest(vectors, query, count)
            except NceLmError as error:  # the other queries still get their answers
                unknown.append(str(error))
                continue
            rows = [f"{cosine:.3f}\t{printable(word)}" for word, cosine in found]
            if len(queries) > 1:
                rows = [printable(describe(query)), *rows, ""]
            neighbours = [{"word": word, "cosine": cosine} for word, cosine in found]
            print_result({"query": describe(query), "nearest": neighbours}, json, "\n".join(rows))
        if unknown:
            raise NceLmError(" ".join(unknown))

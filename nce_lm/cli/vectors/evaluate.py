from typing import Annotated, Any

from typer import Argument

from nce_lm.cli import options
from nce_lm.cli.results import print_result
from nce_lm.cli.terminal import log, printable, reporting

_LOW_COVERAGE = 0.25


def command(
    sets: Annotated[list[str], Argument(help="Files of analogies, or of word pairs with scores.")],
    model: options.Vectors = None,
    json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Measure vectors on analogy and similarity sets.

    \b
      nce-lm vectors eval questions-words.txt wordsim353.tsv
    """
    with reporting(quiet):
        from nce_lm.vectors.evaluation import evaluate
        from nce_lm.vectors.sets import read_set
        from nce_lm.vectors.stored import open_vectors

        contents = [read_set(path) for path in sets]
        vectors = open_vectors(model)
        for path, items in zip(sets, contents, strict=True):
            result = evaluate(vectors, items)
            if result["coverage"] < _LOW_COVERAGE:
                log.warning(
                    f"the vectors cover only {result['coverage']:.0%} of {path}, so its figure "
                    "says little. Is it in their language? More text would cover more."
                )
            print_result({"set": path} | result, json, f"{_row(result)}  {printable(path)}")


def _row(result: dict[str, Any]) -> str:
    name, style = ("accuracy", "6.1%") if "accuracy" in result else ("spearman", "6.3f")
    figure = f"{'none':>6}" if result[name] is None else f"{result[name]:{style}}"
    return f"{name} {figure}  on {result['coverage']:4.0%} of {result['items']:<6,}"

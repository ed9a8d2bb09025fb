"""`nce-lm interpolate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from nce_lm.base.strings import escape_unprintable
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_result
from nce_lm.cli.settings import READING
from nce_lm.cli.tables import evaluation_table
from nce_lm.io.files import find_sources

if TYPE_CHECKING:
    from nce_lm.api.runs import Description


@command(f"{READING} --no-oov-penalty --device --threads")
def interpolate(
    call: Call,
    models: Annotated[
        list[Path],
        Argument(parser=options.path, help="Run folders, exported files, or ARPA or KenLM files."),
    ],
    out: Annotated[
        Path, Option(metavar="DIR", parser=options.path, help="The folder to write the mixture to.")
    ],
    valid: Annotated[
        str | None, Option(metavar="FILE", help="Text from your domain, to fit the weights to.")
    ] = None,
    weights: Annotated[
        list[str] | None, Option(metavar="0.7,0.3", help="Fixed weights, one for each model.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Mix language models into one weighted model.

    \b
      nce-lm interpolate runs/web runs/legal --valid dev.txt --out runs/mixed
    """
    from nce_lm.api import runs

    mixture = runs.interpolate(
        models,
        out,
        valid=[] if valid is None else find_sources([valid]),
        weights=options.parse_numbers("--weights", weights),
        config=call.config,
        overwrite=overwrite,
    )
    print_result(mixture.facts, json, summarise_mixture(mixture))


def summarise_mixture(mixture: "Description") -> str:
    """List the members with their weights and, if it has a validation text, their perplexities."""
    facts, stored = mixture.facts, mixture.stored
    assert stored
    lines = [
        f"{stored.path} is a mixture, with a vocabulary of {facts['vocabulary_size']:,}",
        "",
        f"weight{'perplexity':>12}  part",
    ]
    for index, member in enumerate(stored.manifest["parts"]):
        perplexity = f"{facts['perplexities'][index]:,.2f}" if facts["valid"] else ""
        lines.append(f"{member['weight']:.4f}{perplexity:>12}  {member['source']}")
    text = "\n".join(map(escape_unprintable, lines))
    if facts["valid"]:
        text += "\n\n" + evaluation_table({"valid": facts["valid"]})
    return text

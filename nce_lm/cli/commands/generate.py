"""`nce-lm generate`."""

from typing import Annotated

from typer import Argument, Option

from nce_lm.base.progress import progress_task
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_text
from nce_lm.config.sampling import SamplingOptions


@command("--device --precision --threads", streams_results=True)
def generate(
    call: Call,
    prompt: Annotated[
        str, Argument(help="The text that each line begins with.", show_default=False)
    ] = "",
    model: options.Model = None,
    count: Annotated[
        int, Option("--count", "-n", metavar="N", help="How many lines to sample.")
    ] = 1,
    temperature: Annotated[
        float,
        Option(
            metavar="T",
            help="Lower values give less varied text; 0 always takes the likeliest word.",
        ),
    ] = SamplingOptions.temperature,
    top_p: Annotated[
        float,
        Option(
            metavar="P", help="Draw only from the likeliest words whose probabilities add up to P."
        ),
    ] = SamplingOptions.top_p,
    max_tokens: Annotated[
        int, Option(metavar="N", help="The most tokens to add to a line.")
    ] = SamplingOptions.max_tokens,
    no_unk: Annotated[bool, Option("--no-unk", help="Never draw the unknown word.")] = False,
    seed: Annotated[
        int | None, Option(metavar="N", help="The random seed. Default: a new one each time.")
    ] = None,
) -> None:
    """Sample lines of text.

    \b
      nce-lm generate -m runs/news --count 5 "the bank said"
    """
    from nce_lm.api.loading import find_language_models
    from nce_lm.api.model import generate_lines, open_model

    sampling = SamplingOptions(count, temperature, top_p, max_tokens, seed, no_unk)
    (stored,) = find_language_models([model])
    with (
        open_model(stored, call.config.runtime, is_light_work=True) as language_model,
        progress_task("Generating", count) as update_progress,
    ):
        for done, line in enumerate(generate_lines(language_model, prompt, sampling), 1):
            print_text(line)
            update_progress(done)

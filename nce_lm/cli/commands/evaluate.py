"""`nce-lm eval`."""

import os
import stat
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from nce_lm.base.errors import ConfigError, log
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_result
from nce_lm.cli.settings import READING, SCORING
from nce_lm.cli.tables import evaluation_table
from nce_lm.devices.ranks import read_rank_info
from nce_lm.io.files import find_sources


@command(f"--context --no-memory {READING} {SCORING}", is_distributed=True)
def evaluate(
    call: Call,
    text: Annotated[
        list[str] | None,
        Argument(help="Files, folders, or - for standard input. Default: the run's held-out text."),
    ] = None,
    model: options.Model = None,
    json: options.Json = False,
) -> None:
    """Measure a model's exact perplexity.

    \b
      nce-lm eval -m runs/news test.txt
    """
    from nce_lm.api.loading import find_language_models
    from nce_lm.api.model import evaluate_sources, open_model

    sources = find_sources(text or ())
    (stored,) = find_language_models([model])
    rank_info = read_rank_info()
    if rank_info.world_size > 1 and not all(source.is_file for source in sources):
        raise ConfigError("every rank reads the text, so it cannot be a pipe. Name a file.")
    if not sources and _is_stdin_redirected():
        log.warning("evaluating the held-out text. To read standard input: nce-lm eval -")
    with open_model(stored, call.config.runtime, rank_info=rank_info) as language_model:
        figures = asdict(evaluate_sources(language_model, sources, call.settings))
    if rank_info.rank == 0:
        heading = "" if sources else "held out"
        print_result(figures, json, evaluation_table({heading: figures}))


def _is_stdin_redirected() -> bool:
    try:
        mode = os.fstat(0).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)

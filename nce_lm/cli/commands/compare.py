"""`nce-lm compare`."""

import textwrap
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nce_lm.base.errors import log
from nce_lm.cli import options
from nce_lm.cli.command import Call, command
from nce_lm.cli.output import print_json, print_text
from nce_lm.storage.locating import locate_model

_MAX_NOTE_WIDTH = 100


@command()
def compare(
    call: Call,
    run: Annotated[
        list[Path],
        Argument(
            parser=options.path, help="Run folders or exported files, all of one kind of model."
        ),
    ],
    all_settings: Annotated[
        bool, Option("--all", help="Also show settings that are derived from other settings.")
    ] = False,
    json: options.Json = False,
) -> None:
    """Show how runs differ in settings, quality and time.

    \b
      nce-lm compare runs/unigram runs/uniform runs/bigram
    """
    from nce_lm.api.comparing import compare_runs
    from nce_lm.cli.comparison import comparison_notes, comparison_table, explain_obstacles
    from nce_lm.cli.grid import terminal_width

    comparison = compare_runs([locate_model(path) for path in run], all_settings)
    if json:
        if comparison.obstacles:
            reasons = " ".join(explain_obstacles(comparison))
            log.warning(f'compare a figure only between runs that agree in "groups". {reasons}')
        print_json(comparison.runs)
        return
    width = terminal_width()
    note_width = min(width or _MAX_NOTE_WIDTH, _MAX_NOTE_WIDTH)
    paragraphs = [comparison_table(comparison, width)]
    for note in comparison_notes(comparison):
        paragraphs.append(textwrap.fill(note, note_width, break_on_hyphens=False))
    print_text("\n\n".join(paragraphs))

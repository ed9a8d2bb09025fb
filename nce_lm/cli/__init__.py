"""The `nce-lm` command: it parses options, calls `nce_lm.api`, and shows the result.

    app.py         the list of commands. Start reading here
    commands/      a module for each command, or for each group of them
    command.py     the decorator that makes a function into a command
    settings.py    the options that stand for settings, and `--set`
    options.py     the other options that several commands share, and their parsers
    conversion.py  converting simple values without typer's slow imports
    repeated.py    refusing two values for an option that takes one
    help.py        help that fits on a screen
    terminal.py    messages and exit statuses, on standard error
    progress.py    progress bars, or progress as lines in a log
    output.py      results, on standard output
    tables.py      tables of figures
    comparison.py  the table and the notes of `compare`
    grid.py        fits a table with a row for each run to the terminal
    cards.py       the model card of `info --card`
    conditions.py  which model each of a filter's conditions belongs to
    streams.py     what the commands that read a stream of records share

Only the module of the command that is run is imported, but `--help` imports them all. So whatever
`score` does not need as well is imported inside the function that uses it.
"""

import os

# Without this, numpy's threads would spin on our cores for a tenth of a second after each product.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

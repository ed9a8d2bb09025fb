"""Small tools that every other package may use. They know nothing of models or of settings.

Talking to the user:
    errors.py         the exceptions, the logger, and phrases that many messages share
    names.py          spells an option as the caller would write it, in a shell or in Python
    progress.py       lets long work report its progress
    units.py          formats and parses sizes and durations
    strings.py        prepares strings for a terminal or a JSON file

Numbers:
    arrays.py         type names for NumPy arrays
    correlation.py    Spearman's rank correlation
    logarithms.py     converts nats to bits, to base 10 and to a perplexity

Processes and threads:
    workers.py        `map` over a pool of processes or of threads
    signals.py        catches the signals that ask a program to stop
    properties.py     a `cached_property` that is safe under fork

Files:
    checksums.py      the checksum of a file or of some bytes
    compression.py    writes compressed files
    paths.py          where the cache is
"""

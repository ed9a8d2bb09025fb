"""How models of every kind are kept on disk.

A model is stored in one of two ways: as the *run folder* that training leaves, or as one *exported
file*. Both are read through `StoredModel`, so start with `stored_model.py`.

Reading:
    stored_model.py     the interface, and the parsing of the files that every model has
    run_folder.py       a run folder
    exported.py         an exported file
    locating.py      finds a model that is on the Hub, or alone in a folder
    finding.py          opens whichever a user has named, or else the latest run
    verification.py     compares every file with its checksum, for `info --verify`

Writing:
    run_writer.py       a run folder
    exporting.py        an exported file

Formats:
    layout.py           the names of a model's files
    manifest.py         run.json and report.json
    tensors.py          files of tensors
    quantisation.py     tables with a few bits for each number
    fasttext_file.py    the header of fastText's binary files
    migrations.py       the formats of earlier releases, which no other module here knows
"""

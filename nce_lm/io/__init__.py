"""Reading users' files as clean text, and writing outputs safely.

There are two ways to read. Start with the one that you need:

    records.py      streams batches of records as they arrive, for `score`, `filter` and the like
    whole_files.py  reads everything into one temporary file, for training and evaluation

Both take the input through these steps:

    files.py        finds the sources that a user names, with folders.py, and reads their bytes
    compression.py  undoes gzip, bzip2, xz and zstd
    opening.py      detects the encoding (encodings.py), and refuses non-text (lookalikes.py)
    batches.py      holds records: lines, CSV or TSV (delimited.py, rows.py), Parquet (parquet.py)
    raw_chunks.py   decodes the bytes, and takes the text from a JSON record's field (fields.py)
    json_lines.py   is the fast way to take those texts, which it packs end to end (packed.py)
    regular_rows.py is the same for the usual rows of CSV or TSV
    other_fields.py reads a second field of each record, such as its labels
    cleaning.py     defines clean text, and produces it; normalising.py has the optional rules

Clean text is stored by documents.py, and cut into pieces by chunks.py. symbols.py has its special
tokens, and fingerprints.py recognises a training file in it.

batch_workers.py hands batches to worker processes.

A *block* is bytes as they were read, cut anywhere. A *chunk* is whole lines, or a piece of one long
line. A *batch* is whole records.

For writing, start with outputs.py. It builds on atomic.py, permissions.py and file_identity.py.
snapshots.py protects a loaded model from changes to its file.
"""

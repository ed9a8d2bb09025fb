"""Where the output of `score` and `filter` goes, and how records are written there.

    writers.py       writes records in the format that they were read in
    escaping.py      keeps users' text from steering a terminal or a spreadsheet
    json_values.py   writes columns of numbers and names as JSON
    destinations.py  defines a destination, and has the plain kind, streams

With `--out DIR`, each input file is a *shard*, and gets an output file of its own:

    shard_names.py   finds the shards, and names their outputs
    folders.py       is the destination that writes them, and can resume after a kill
    commits.py       holds their locks, and puts the files of small ones in place together
    shard.py         has the paths of one shard's files
    overwriting.py   decides which existing files may be replaced
    receipts.py      records how each output was made; migrations.py reads older receipts
"""

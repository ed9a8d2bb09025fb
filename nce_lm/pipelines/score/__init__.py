"""`nce-lm score` writes what a model says of each record, in the format that the user chooses.

Start with formats.py, which calls the others:

    formats.py      chooses the format, and has those with one number for each record
    figures.py      computes the several figures that `jsonl` and `records` give for each record
    annotating.py   adds those figures to JSON records; columns.py adds them to tables
    kenlm_query.py  imitates the output of KenLM's `query`
    spellings.py    finds how the tokens are written, for that
    surprisal.py    writes a table with a row for each token or word
    tokens.py       lists each record's tokens or words, for that table
"""

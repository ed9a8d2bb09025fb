"""Learns a table for embedding texts, by ranking NCE with the rest of each batch as the noise.

A text is ranked against its *partner*, and there are three sources of those:

    distilling.py    a teacher's vector of the same text, for `--teacher`
    pairs.py         the other text of a pair, for `--paired-with`
    spans.py         another part of the same text, which needs nothing but the corpus

Start with `trainer.py`, which runs a job with a teacher or with pairs. It uses:

    sampling.py      reads a bounded sample of the texts or of the pairs
    teacher.py       runs a sentence-transformers model. Only it needs torch
    word_pieces.py   learns a tokenizer, if there is no teacher or earlier model to take one from
    tasks.py         what a source of partners must do, and the figures that measure it
    learner.py       the loss, and the update of the table

`word_runs.py` gives a run of word vectors a table too, from its spans.
"""

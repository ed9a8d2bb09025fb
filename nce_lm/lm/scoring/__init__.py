"""Turns text into scores, through a backend. Start with `scorer.py`.

A *record* is what gets one score: a line, or a row or JSON object whose text may have several
lines. It comes as *clean text*, which is lines of UTF-8 that `io/` has decoded and tidied. Under
the context "line" the model starts afresh at each line. Under "stream" it reads a whole *document*,
which is a record or a file.

    scorer.py             from the clean text of some records to their `Scores`
    scores.py             the result, with the figures that are derived from it
    options.py            the choices that a user has about how text is scored
    filter_measures.py    the figures that records are ranked by
    evaluation.py         the perplexity of a whole text
    summary.py            what `nce-lm info` says

The scorer gets each token's log-probability from one of these:

    plain.py              straight from the backend, for whole lines
    fragments.py          for lines that lack their start
    streams.py            for documents, with `document_cache.py`
    leave_one_out.py      for lines that the model may have been trained on, with `memorisation.py`
    short_texts.py        a shortcut for one short record

These notice when a model is given the text that it was trained on:

    overlap.py            warns that the scores are too good
    own_corpus.py         stops a filter whose exported model cannot correct for that
"""

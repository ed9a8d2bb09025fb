"""Turns text into scores, through a backend.

    scorer          from the bytes of some records to their `Scores`; start here
    scores          the result, with the figures that are derived from it
    options         the choices that a user has about how text is scored
    evaluation      the perplexity of a whole text
    summary         what `nce-lm info` says

The scorer gets each token's log-probability from one of these:

    plain           the backend's own, for whole lines
    fragments       for lines that lack their start
    streams         for documents, whose lines share a history, with the `document_cache`
    leave_one_out   for lines that the model may have been trained on, with `memorisation`
    short_texts     a shortcut for one short record

`overlap` and `own_corpus` notice a model's own training text, and `filter_measures` has the figures
that texts are ranked by.
"""

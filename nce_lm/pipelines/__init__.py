"""The commands that stream records through a model. Each has its own folder:

    score/          `nce-lm score` writes each record's score
    filter/         `nce-lm filter` passes on the records that a model likes
    rescore/        `nce-lm rescore` scores and reranks the n-best lists of a decoder

`vectors embed` and `vectors search` are in `embedding.py` and `searching.py`.

The first three get their records from a *pipeline*, which is some sources with a loaded model:

    pipeline.py     yields batches of records with a language model's scores. Start here
    labelling.py    does the same with a classifier. `predictions.py` formats `classifier predict`
    chain.py        runs several models over the same records
    inner_lines.py  treats the lines inside each record as records, for `filter --lines`

`score` and `filter` also share these:

    measures.py     turns scores into one value for each record, such as its perplexity
    junk.py         is the one measure that depends on a line's neighbours
    output/         writes records back in their own format, to streams or to a folder of shards

Nothing here knows of the terminal: results go to a function that takes bytes, and messages to the
log. torch is imported only if a model needs it.
"""

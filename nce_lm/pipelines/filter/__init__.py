"""`nce-lm filter` passes on, unchanged, the records that a model likes.

Each model gives a record a *value*, such as its perplexity, and lower is better. With only bounds,
such as `--max`, a record is kept or dropped as soon as it is scored. `--keep` and `--buckets` go by
the last model's ranking, so they take two passes: the first saves every value, and the second
writes the records.

    loop.py       keeps or drops each record. Start here
    criteria.py   checks and holds what the user asked one model to keep
    conditions.py parses `--where`
    rules.py      decides from a record's values where it goes
    reasons.py    marks a rejected record with the condition that it failed
    values.py     gets the records' values from a language model or a classifier
    ranking.py    finds where to cut the saved values, without holding them in memory
    summary.py    reports what was kept, and the options that would repeat the cut-off
    preview.py    is `--preview`, with histogram.py

The measures that `--by` chooses from are in `lm/scoring/filter_measures.py`.
"""

"""Classifiers of text: those that nce-lm trains, and those that fastText has trained.

The model is like fastText's. A text is a bag of hashed features, its vector is a weighted sum of
their rows in a table, and a label's score is the product of that with the label's vector. The core
(`core/classifier/`) does the arithmetic. `docs/mathematics.md` has the formulas.

To follow a prediction, read these in order:

    loading.py        opens a run folder, an exported file, or a fastText file
    model.py          what all three give: a loaded classifier, which predicts
    features.py       how a text becomes features
    weights.py        the arrays of a classifier that nce-lm has trained
    embedding_head.py the part that reads text embeddings, if it was trained with some
    calibration.py    how scores become probabilities
    score_scale.py    how a scorer's labels become a number
    coverage.py       how much of a text the model must know to be trusted
    fasttext.py       reads fastText's tables
    migrations.py     reads the formats of earlier releases

Training starts in `trainer.py`, and `training/` has its steps. The other commands are:

    evaluation.py     `classifier eval`. `meter.py` computes its figures, and `copies.py` recognises
                      the texts that the model was trained on
    explaining.py     `predict --explain`
    export.py         `export`. `pruning.py` chooses the rows that the file keeps

Labelled text is read by `reading.py`. It finds labels in a line by `label_words.py`, and in a field
by `label_names.py`. `label_sets.py` tells which names are the same label, and `numbers.py` reads
scores. The result is the `Example` of `example.py`, or for training `packed_examples.py`.
`counting.py` counts their features, and `kept_examples.py` stores a sample in the run folder.
"""

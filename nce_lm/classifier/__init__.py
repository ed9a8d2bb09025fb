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
    coverage.py       how much of a text the model must know to be trusted
    fasttext.py       reads fastText's tables
    migrations.py     reads the formats of earlier releases

Training starts in `trainer.py`, and `training/` has its steps. The other commands are:

    evaluation.py     `classifier eval`. `meter.py` computes its figures, and `copies.py` recognises
                      the texts that the model was trained on
    export.py         `export`. `pruning.py` chooses the rows that the file keeps

Labelled text is read by `reading.py` and `label_names.py`. `kept_examples.py` stores a sample of it
in the run folder.
"""

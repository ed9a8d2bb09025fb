"""The steps of training a classifier. `classifier/trainer.py` calls them, in this order:

    storing.py          puts the labelled text into temporary files (`disk_arrays.py`), as the
                        `Examples` of `examples.py`
    plan.py             fills in the settings that the user has left open, by rule
    grouping.py         finds near copies, so that they stay on one side of any split
    secrets.py          marks the strings that may be passwords, so that they are not learnt
    final_model.py      tunes the plan, and trains and calibrates the model that is kept

That last step trains many models. It uses:

    samples.py          splits the examples into those that are learnt and those that are held out
    tuning.py           searches for the best settings, or cross-validates them
    census.py           counts a sample's features, which decides what gets a row
    initialisation.py   makes the weights to start from
    fitting.py          trains one model, by SGD in the core
    trials.py           measures a model on the held-out examples
    calibrating.py      fits the map from its scores to probabilities
    head_fitting.py     adds any text embeddings to it, by the search in `lbfgs.py`

A *plan* is a configuration with every setting filled in. A *parent* is the model that --init-from
names. A *group* is a text together with its copies and near copies. `training_set.py` holds what
all the models of a run are trained from.
"""

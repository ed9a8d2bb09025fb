"""The one way in: everything that a user can do with a model, for Python and the command line.

A Python program uses the names that `nce_lm` itself exports. A command calls the same code. Where
it needs more than the documented call offers, such as lines as soon as they are generated, the
module has a further function that both of them use. Those functions are not public.

    training.py       `train`, `train_vectors` and `train_classifier`
    model.py          `load` and `Model`, the language model. Start reading here
    classifier.py     `load_classifier` and `Classifier`
    vectors.py        `load_vectors` and `Vectors`
    embedding.py      embedding and searching the records of files
    exporting.py      writing a language model or a classifier as one file
    runs.py           describing, mixing and plotting stored models
    comparing.py      the settings and the figures of several runs, side by side

Those are built on:

    jobs.py           making a training job of any kind, and running it
    loading.py        from a path to a model that is ready to compute
    scores.py         `Score`, and scoring Python's strings
    training_data.py  training on Python's strings in place of files
    strings.py        encoding and cleaning Python's strings
    arguments.py      checks of Python's arguments
    pickling.py       a model pickles as its path
    process.py        leaving the caller's process as it was found

This file imports none of them, so that a command waits only for those that it uses.
"""

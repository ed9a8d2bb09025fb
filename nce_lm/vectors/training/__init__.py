"""Trains word vectors by skip-gram or CBOW. "Word vectors" in docs/mathematics.md has the method.

Start with `trainer.py`, which runs a job from the user's files to a finished run folder.

    plan.py             chooses the settings that the user left open
    initialisation.py   the weights to start from: random, or those of --init-from
    learner.py          takes one step at a time, for the shared training loop
    objective.py        what is minimised
    sampling.py         subsamples the text, and draws noise words
    row_rates.py        gives each row of the tables its own learning rate
    backend.py          the interface of a *backend*, which does the arithmetic of a step
    core_backend.py     the backend for a CPU, which is the compiled core
    torch_backend.py    the backend for a GPU, which is torch

There are two tables. The *input table* has a row for each word, and then one for each character
n-gram. The *context table* has a row for each word, which is used when that word is predicted.
"""

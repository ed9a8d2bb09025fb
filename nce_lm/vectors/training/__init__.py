"""Trains word vectors by skip-gram or CBOW. "Word vectors" in docs/mathematics.md has the method.

Start with `trainer.py`, which runs a job from the user's files to a finished run folder.

    plan.py             chooses the settings that the user left open
    initialisation.py   the weights to start from: random, or those of --init-from
    learner.py          takes one step at a time, for the shared training loop
    objective.py        what is minimised
    sampling.py         subsamples the text, and draws noise words
    row_rates.py        gives each row of the tables its own learning rate
    backend.py          the interface of the two things that can compute a step:
    core_backend.py         the compiled core, on a CPU
    torch_backend.py        torch, on a GPU

There are two tables. The *input table* has a row for each word, and then one for each character
n-gram. The *context table* has a row for each word, which is used when that word is predicted.
"""

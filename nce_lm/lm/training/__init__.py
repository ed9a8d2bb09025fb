"""Trains a language model, from the user's files to a run folder and its report.

Start with `trainer.py`, which tells the whole story. The loop that it calls, and the preparation of
the corpus, are shared with word vectors and live in `nce_lm/training/`.

Before the first step:
    plan.py            fits the run into its budget, using the next four
    settings.py        the rules that fill in the settings which the user left open
    speed.py           estimates how long each stage takes
    timed_steps.py     times a few of torch's steps, to correct `speed.py`'s estimate
    memory.py          estimates the memory that training needs
    counts.py          counts the corpus's n-grams
    parent.py          what a run takes from the model that --init-from names

The steps, which either the core or torch takes:
    learner.py         what the two learners have in common
    core_learner.py    the core's, for the usual model on a CPU
    core_noise.py      the tables from which the core draws noise
    initialisation.py  the core's first weights
    torch_learner.py   torch's, for everything else
    step.py            one step in torch, which is the reference for the core's
    graphs.py          that step again, replayed as a CUDA graph

After the last step:
    evaluation.py      the exact figures for the report
"""

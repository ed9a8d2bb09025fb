"""The part of training that language models, word vectors and classifiers share.

Each kind of model has a trainer in its own package. The trainers of language models and of word
vectors go through these stages, and a classifier's uses the job, the folder and the budget:

1. The user's request is a `Job`.
2. `prepare_job` locks the output folder, decides the settings and prepares the corpus.
3. The trainer makes a *plan*, by choosing the settings that the user left open, and a `Learner`.
4. `begin_run` writes the run's first files.
5. `train_loop` takes steps until the budget is spent, and saves checkpoints on the way.

A run that is stopped and resumed consists of several *attempts*. Start with `loop.py`.

Before the first step:
    job.py              what the user asked for
    preparation.py      `prepare_job`, which uses the next three
    output_folder.py    chooses, checks and locks the run's folder
    resuming.py         what may and may not change under --resume
    inheriting.py       what a run takes from the model that --init-from names
    rules.py            the power laws that plans are made of
    new_run.py          `begin_run`

The loop:
    loop.py             `train_loop`
    learner.py          what the loop needs from a model
    batches.py          the order in which the corpus is read
    budget.py           how much of the epochs or of the time is spent
    checkpoints.py      saves a run's progress, and restores it
    core_objectives.py  the numbers by which the C++ core knows the losses
    contention.py       warns if other work is using the cores

What the user sees:
    reporting.py        the opening summary, the metrics, the progress line and the report
    board.py            the metrics again, for TensorBoard
    charts.py           draws the metrics, for `nce-lm plot`
    chart_scales.py     chooses the charts' axes, so that no one run hides the others
    comparison/         how several runs differ, and which of their figures can be compared
"""

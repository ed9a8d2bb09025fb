"""The code behind `scripts/benchmark`, which measures nce-lm beside its peers.

The benchmark is made of sections, each of which prints one table. To add one:

1. Write a module in `sections/`. Its docstring says what it measures, against which peer, and
   how. It has a one-line `TITLE`, and a function `run(bench)` that prints rows with `show`.
   `sections/networks.py` is the shortest example, and `sections/quality.py` has a peer.
2. List it in `SECTIONS`, in `sections/__init__.py`.
3. If it needs data besides the corpus, give `Bench` a field and `scripts/benchmark` an option.
4. If docs/performance.md quotes it, give it an entry in `suite.py`.

A section whose peer or data is missing prints a row that says so, and returns.

What the sections share:

    harness.py         `Bench`: the corpus, the options and a scratch folder. Start reading here.
    suite.py           the runs from which docs/performance.md is written
    commands.py        running a program, and measuring its time and memory
    timing.py          timing functions, and taking turns so that comparisons are fair
    report.py          printing rows, and the AUC
    pictures.py        plots of quality against time, size or speed
    models.py          the models that several sections use, each trained once
    training_steps.py  single training steps in this process, by the package's internals
    scoring_speed.py   the speed of a command that scores lines
    word_vectors.py    training and evaluating word vectors
    labelled.py        labelled text, and web lines that people marked as junk
    speech.py          recordings with their true words
    unknown_text.py    one measurement of the `classifiers` section
    peers/             the programs that nce-lm is compared with
    programs/          steps of training that run in a process of their own
"""

"""A backend computes the probabilities of a loaded model, given token ids. Start with `base.py`.

Interfaces:
    base.py             what every backend does
    network.py          what the backends of a single model do besides

Backends:
    compiled.py         the C++ core, which serves wherever it can
    core_model.py       hands it a model
    core_threads.py     divides a text among its threads
    pytorch.py          torch, for GPUs and the other networks
    torch_windows.py    cuts a text into its batches
    mixture.py          a weighted mean of other backends
    kenlm.py            an ARPA or KenLM file, as a member of a mixture

Choices:
    choosing.py         makes the right backend for a model
    log_z.py            chooses how a backend finds ln Z, the softmax's log normaliser
    calibration.py      measures how far off the quick ways of finding it are
"""

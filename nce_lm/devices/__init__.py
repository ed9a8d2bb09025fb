"""Decides where work runs: on which device, in what precision, with how many threads and ranks.

The answer is a *runtime*. Start with `runtime.py`, which defines it.

These modules do not import torch, so that the C++ core can train and score without it:
    runtime.py          the runtime's base class, and the runtime of the core
    ranks.py            which process of a distributed job this is, and what its processes exchange
    limits.py           the cores and the RAM that this process may use
    gpus.py             guesses whether there is a GPU
    tuning.py           tunes the memory allocator and the tokenizers library for a command

These do:
    torch_runtime.py    the runtime of torch, on a CPU or a GPU
    torch_setup.py      chooses that runtime from the settings, and sets torch up for it
    cuda.py             chooses a GPU, or explains why none can be used
    distributed.py      connects the ranks by torch.distributed
"""

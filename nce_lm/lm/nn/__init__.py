"""The language model in plain torch, for any device. The C++ kernels are tested against it.

model.py          `TorchModel`, which joins the pieces. Start here
networks.py       the LSTM, GRU, transformer and log-bilinear networks
gate.py           the gate, which mixes the softmax with n-gram counts and the history's own words
normalisers.py    the ways to find ln Z outside training
optimizers.py     AdamW for the network, and RMSProp for the tables of word vectors
architectures.py  sizes and starting values. Only this file does without torch
"""

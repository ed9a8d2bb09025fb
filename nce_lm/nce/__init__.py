"""Noise-contrastive estimation (NCE), which all three kinds of model share.

A softmax over V words costs O(V) for each token. NCE avoids that by learning to tell the true word
from k *noise* words, drawn from a known distribution q. `docs/mathematics.md` has the theory.

Read the files in this order:

    losses.py         the formulas of the sampled losses. To add a loss, start here
    distributions.py  the noise distributions q. To add one, start here
    bigrams.py        the one that depends on the previous word
    noise.py          drawing noise for a batch, in torch
    objectives.py     the ways to call a loss, including the public `nce_loss`
    layer.py          the public `NceOutput`, a complete output layer

Three more support them:

    softmax.py        scores, and the exact ln Z
    alias.py          the table that draws a word in O(1)
    shortlist.py      a fixed sample of the vocabulary, which estimates ln Z outside training

`distributions.py`, `bigrams.py`, `alias.py` and `shortlist.py` must not import torch, since the C++
trainers and the scorer use them without it.
"""

"""The peer Pytorch-NCE, with its published recipe for the Penn Treebank."""

import hashlib
import importlib.util
import time

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Bench, show

_PENN_TREEBANK = "fcea919f6cf83f35"  # how its training text's SHA-256 starts
_EPOCHS, _PERPLEXITY = 40, 101.5  # from the project's own logs
_WIDTH, _LAYERS, _DROPOUT, _SENTENCES, _NOISE = 200, 2, 0.2, 20, 500


def published_result(bench: Bench) -> tuple[float, float] | None:
    """The time of one epoch here times its epochs, and the test perplexity that it reports."""
    with bench.train.open("rb") as file:
        if not hashlib.file_digest(file, "sha256").hexdigest().startswith(_PENN_TREEBANK):
            return None
    if not importlib.util.find_spec("nce"):
        show("Pytorch-NCE", "skipped: not installed")
        return None
    seconds = _epoch_seconds(bench)
    show("Pytorch-NCE", f"one epoch of {_EPOCHS} in {seconds:.0f} s")
    return _EPOCHS * seconds, _PERPLEXITY


def _epoch_seconds(bench: Bench) -> float:
    from nce import IndexLinear

    corpus, device = bench.prepare(bench.train), bench.runtime.device
    size, end_id, ids = len(corpus.vocabulary), corpus.vocabulary.end_id, corpus.text.ids
    ends = np.flatnonzero(ids == end_id)[:-1] + 1
    lines = [torch.tensor([end_id, *line]) for line in np.split(ids, ends)]
    noise = torch.from_numpy(corpus.vocabulary.unigram())  # in fp32 it fails its sum check
    output = IndexLinear(_WIDTH, size, noise=noise, noise_ratio=_NOISE, reduction="none").float()
    embedding = nn.Sequential(nn.Embedding(size, _WIDTH), nn.Dropout(_DROPOUT))
    network = nn.LSTM(_WIDTH, _WIDTH, _LAYERS, dropout=_DROPOUT, batch_first=True)
    model = nn.ModuleList([embedding, network, output]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
    start = time.perf_counter()
    for batch in torch.randperm(len(lines)).split(_SENTENCES):
        words = nn.utils.rnn.pad_sequence([lines[i] for i in batch], True, -1).to(device)
        is_real, words = words[:, 1:] >= 0, words.clamp(min=0)
        with bench.autocast():
            hidden = nn.functional.dropout(network(embedding(words[:, :-1]))[0], _DROPOUT)
            loss = output(words[:, 1:].contiguous(), hidden)[is_real].mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()
    bench.runtime.synchronize()
    return time.perf_counter() - start

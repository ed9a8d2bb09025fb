"""Pytorch-NCE, with its published recipe for the Penn Treebank.

The recipe takes too long to run whole. So one epoch is timed here, and the number of epochs and
the perplexity are taken from the project's own logs.
"""

import hashlib
import importlib.util
import time

import numpy as np
import torch
from torch import nn

from benchmarks.harness import Bench
from benchmarks.peers.output_layers import autocast_like_nce_lm
from benchmarks.pictures import Point
from benchmarks.report import show
from benchmarks.training_steps import prepare_benchmark_corpus
from nce_lm.text.corpus import Corpus

_PENN_TREEBANK_SHA256_PREFIX = "fcea919f6cf83f35"  # of its training text
_PUBLISHED_EPOCHS = 40
_PUBLISHED_TEST_PERPLEXITY = 101.5

# The recipe's settings.
_WIDTH = 200
_NUM_LAYERS = 2
_DROPOUT = 0.2
_SENTENCES_PER_BATCH = 20
_NUM_NOISE_WORDS = 500
_MAX_GRADIENT_NORM = 0.25


def estimate_published_result(bench: Bench) -> Point | None:
    """Return the recipe's seconds on this machine, and its published test perplexity.

    Return None if the corpus is not the Penn Treebank, or if the peer is not installed.
    """
    with bench.train.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if not digest.startswith(_PENN_TREEBANK_SHA256_PREFIX):
        return None
    if not importlib.util.find_spec("nce"):
        show("Pytorch-NCE", "skipped: not installed")
        return None
    seconds = _time_one_epoch(bench)
    show("Pytorch-NCE", f"one epoch of {_PUBLISHED_EPOCHS} in {seconds:.0f} s")
    return Point(_PUBLISHED_EPOCHS * seconds, _PUBLISHED_TEST_PERPLEXITY)


def _time_one_epoch(bench: Bench) -> float:
    from nce import IndexLinear

    corpus = prepare_benchmark_corpus(bench, bench.train)
    sentences = _split_into_sentences(corpus)
    vocabulary_size = len(corpus.vocabulary)
    device = bench.runtime.device

    # In fp32, the distribution would fail the layer's check of its sum.
    noise = torch.from_numpy(corpus.vocabulary.unigram())
    output = IndexLinear(
        _WIDTH, vocabulary_size, noise=noise, noise_ratio=_NUM_NOISE_WORDS, reduction="none"
    ).float()
    embedding = nn.Sequential(nn.Embedding(vocabulary_size, _WIDTH), nn.Dropout(_DROPOUT))
    lstm = nn.LSTM(_WIDTH, _WIDTH, _NUM_LAYERS, dropout=_DROPOUT, batch_first=True)
    model = nn.ModuleList([embedding, lstm, output]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)

    start = time.perf_counter()
    for indices in torch.randperm(len(sentences)).split(_SENTENCES_PER_BATCH):
        batch = [sentences[index] for index in indices]
        padded = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-1).to(device)
        is_real_target = padded[:, 1:] >= 0
        ids = padded.clamp(min=0)
        with autocast_like_nce_lm(bench):
            hidden, _ = lstm(embedding(ids[:, :-1]))
            hidden = nn.functional.dropout(hidden, _DROPOUT)
            loss = output(ids[:, 1:].contiguous(), hidden)[is_real_target].mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
    bench.runtime.synchronize()
    return time.perf_counter() - start


def _split_into_sentences(corpus: Corpus) -> list[torch.Tensor]:
    """Return each line's ids, with </s> at both ends, since it also serves as <s>."""
    ids = corpus.text.ids
    end_id = corpus.vocabulary.end_id
    line_starts = np.flatnonzero(ids == end_id)[:-1] + 1
    return [torch.tensor([end_id, *line]) for line in np.split(ids, line_starts)]

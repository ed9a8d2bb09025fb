"""Gives counts to a model that has none, by counting text that its network writes.

This needs millions of tokens, so it is rougher and much faster than `decoding/sampling`. Many
sequences advance together, and each step draws from a new shortlist and not from all the words.
"""

from pathlib import Path

import numpy as np

from nce_lm.base.arrays import Floats, Ids, Indices
from nce_lm.base.progress import ProgressCallback, progress_task
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.trie import Trie

# The text is this many times as long as the model's corpus, within these limits.
_CORPUS_MULTIPLE = 2
_MIN_TOKENS = 100_000
_MAX_TOKENS = 10_000_000

_MAX_SEQUENCES = 1024
# A sequence is cut off in the middle of its last line, so it should not be much shorter than this.
_MIN_SEQUENCE_TOKENS = 200
_SHORTLIST_SIZE = 2048


def count_sampled_text(network: NetworkBackend, order: int, scratch_folder: Path) -> Trie:
    """Return the counts, up to at least that order, of a text that is sampled from the network."""
    model = network.model
    num_tokens = _CORPUS_MULTIPLE * model.source.manifest["corpus_tokens"]
    num_tokens = min(max(num_tokens, _MIN_TOKENS), _MAX_TOKENS)
    with progress_task("Sampling text", num_tokens) as update:
        ids = sample_text(network, num_tokens, update)
    return count_ngrams(
        ids,
        max(order, 2),  # A trie has at least bigrams.
        model.vocabulary.end_id,
        len(model.vocabulary),
        threads=network.compute.threads,
        folder=scratch_folder,
    )


def sample_text(network: NetworkBackend, num_tokens: int, update: ProgressCallback) -> Ids:
    """Return about that many tokens from the network alone. They are the same at every call."""
    random = np.random.default_rng(0)
    num_sequences = min(_MAX_SEQUENCES, 1 + num_tokens // _MIN_SEQUENCE_TOKENS)
    num_steps = num_tokens // num_sequences
    vectors, offsets = network.output_layer()
    latest_words = network.line_start_words(num_sequences)
    recurrent_states = None
    # Each column is a sequence. The last row is never drawn, so that every sequence ends a line.
    text = np.full((num_steps + 1, num_sequences), network.model.vocabulary.end_id, np.int32)
    for step in range(num_steps):
        hidden, recurrent_states = network.advance_network(latest_words, recurrent_states)
        method = LogZMethod(
            "shortlist", shortlist_size=_SHORTLIST_SIZE, shortlist_phase=random.random()
        )
        # A listed word also stands in for unlisted ones, so its weight multiplies its probability.
        shortlist_weights = network.shortlist(method)
        listed = np.flatnonzero(shortlist_weights)
        listed_offsets = offsets[listed] + np.log(shortlist_weights[listed])
        probs = softmax(hidden, vectors[listed], listed_offsets)
        text[step] = listed[_draw_from_rows(probs, random)]
        latest_words = np.column_stack([latest_words[:, 1:], text[step]])
        update(step * num_sequences)
    return text.T.ravel()


def softmax(hidden: Floats, vectors: Floats, offsets: Floats) -> Floats:
    """Return softmax(hidden · vector + offset) over just the given words, as [histories, words]."""
    scores: Floats = hidden @ vectors.T + offsets
    scores -= scores.max(1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(1, keepdims=True)
    return scores


def _draw_from_rows(probs: Floats, random: np.random.Generator) -> Indices:
    """Return a column for each row, drawn by that row's probabilities."""
    cumulative = probs.cumsum(1)
    thresholds = random.random((len(probs), 1), np.float32) * cumulative[:, -1:]
    return np.asarray((cumulative < thresholds).sum(1))

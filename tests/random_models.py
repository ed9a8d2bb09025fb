"""Random models of every shape that the core supports, with lines for them to score."""

import math
import random

import numpy as np
from model_helpers import (
    encoded,
    language_model,
    random_model,
    vocabulary_of,
    zipf,
)

from nce_lm.config.schema import ModelConfig
from nce_lm.lm.backends.base import LogZMethod, TokenScores
from nce_lm.lm.ngrams.counting import count_ngrams
from nce_lm.lm.ngrams.pruning import NgramRanking
from nce_lm.storage.quantisation import quantise_weights

END = 0
EXACT = LogZMethod("exact", charges_spelling=True)
LEARNT = LogZMethod("learnt", charges_spelling=True)
METHODS = (
    EXACT,
    LogZMethod("shortlist", charges_spelling=False, shortlist_size=30),
    LEARNT,
    LogZMethod("mean", constant=0.7),
)
NETWORK_SHAPES = [
    {"layers": 1},  # The usual shape is listed twice, so that it is drawn more often.
    {"layers": 1},
    {"layers": 3},
    {"arch": "log-bilinear", "layers": 1, "span": 1},
    {"arch": "log-bilinear", "layers": 1, "span": 6},
]


def random_lines(rng, count, vocabulary_size):
    """Return lines of word ids, each with its end mark. Some are blank, and a few are long."""
    lengths = rng.choice([0, 1, 3, 8, 20, 300], count, p=[0.1, 0.2, 0.3, 0.2, 0.18, 0.02])
    lines = []
    for length in lengths:
        words = rng.zipf(1.6, length) % (vocabulary_size - 1) + 1
        lines.append(np.append(words, END).astype(np.int32))
    return lines


def random_weights(config, vocabulary):
    module = random_model(config, vocabulary.unigram())
    weights = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    for name, array in weights.items():
        if name.startswith("network"):
            array *= min(1, 3 / config.dim**0.5)  # or a wide network would be chaotic
    return weights


def random_log_z_head(rng, num_vectors, dim):
    vectors = rng.normal(size=(num_vectors, dim)) / 3
    offsets = rng.normal(size=num_vectors) - 3
    return {"vectors": vectors.astype(np.float32), "offsets": offsets.astype(np.float32)}


def with_unknown_words(rng, line, vocabulary):
    """Return the line with about a tenth of its words replaced by the word "unknown"."""
    (unknown_id,) = vocabulary.encode_for_scoring(["unknown"])
    is_replaced = (rng.random(len(line)) < 0.1) & (line != END)
    return np.where(is_replaced, unknown_id, line)


def random_case(seed):
    """Return a model of any shape that the core supports, and 60 lines for it to score."""
    rng = np.random.default_rng(seed)
    choose = random.Random(seed).choice
    size = choose([5, 70, 200])
    dim = choose([1, 7, 16, 32, 48, 70])
    order = choose([0, 2, 3, 5, 8])
    shape = choose(NETWORK_SHAPES)
    is_tied = choose([True, False])
    is_compressed = choose([True, False])  # as an exported file is
    num_head_vectors = choose([3, 100])
    has_cache = choose([True, True, False])

    config = ModelConfig(dim=dim, tied=is_tied, ngrams=order, cache=has_cache, **shape)
    vocabulary = vocabulary_of(["</s>", "<unk>", *map(str, range(2, size))], 1e4 * zipf(size))
    weights = random_weights(config, vocabulary)
    counts = None
    if order:
        counts = count_ngrams(np.concatenate(random_lines(rng, 300, size)), order, END, size)
        weights["gate.sharpness"] = np.array(0.8, np.float32)
        corrections = rng.normal(size=weights["gate.corrections"].shape)
        weights["gate.corrections"] = corrections.astype(np.float32)
    if is_compressed:
        weights = quantise_weights(weights, tier_starts=sorted(rng.integers(size, size=3)))
        if order:
            counts = NgramRanking(counts).keep_best(counts.num_ngrams / 3)
    head = random_log_z_head(rng, num_head_vectors, dim)
    lines = [with_unknown_words(rng, line, vocabulary) for line in random_lines(rng, 60, size)]
    return language_model(config, vocabulary, weights, counts, head), lines


def score_lines(backend, lines, method, context="line"):
    """Score the lines as three documents. A token that the backend misses gets NaN and -1."""
    line_starts = np.cumsum([0, *map(len, lines)])
    text = encoded(np.concatenate(lines), documents=line_starts[[0, 1, len(lines) // 2]])
    num_tokens = len(text.ids)
    scores = TokenScores(
        positions=slice(0, num_tokens),
        log_probs=np.full(num_tokens, math.nan),
        log_zs=np.full(num_tokens, math.nan),
        softmax_posteriors=np.full(num_tokens, math.nan),
        longest_ngram_counts=np.full(num_tokens, -1),
    )
    for batch in backend.score_in_batches(text, method, context):
        scores.log_probs[batch.positions] = batch.log_probs
        scores.log_zs[batch.positions] = batch.log_zs
        scores.softmax_posteriors[batch.positions] = batch.softmax_posteriors
        scores.longest_ngram_counts[batch.positions] = batch.longest_ngram_counts
    return scores

"""Measures how much a network knows its corpus by heart, so that leave-one-out can charge for it.

The corpus and the held-out text may differ in difficulty, so their costs cannot just be compared.
Each is divided by its cost under the counts alone, which know nothing by heart once a line has been
left out of them:

    ratio(text)  = (its nats under the model) / (its nats under the counts alone)
    memorisation = ratio(held-out text) / ratio(corpus) - 1

Only the tokens whose full-length n-gram no other line has are counted. The result is about 0.02
after one epoch, and 0.3 after twenty.
"""

import numpy as np

from nce_lm.base.arrays import Doubles, Ids
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.backends.calibration import SHORTLIST_SIZE
from nce_lm.lm.backends.network import NetworkBackend
from nce_lm.lm.ngrams.counts import TokenCounts
from nce_lm.lm.scoring.leave_one_out import LeaveOneOut

# Each text is measured on about this many samples, each of about this many tokens.
_NUM_SAMPLES = 200
_SAMPLE_TOKENS = 200
_MIN_MEASURED_TOKENS = 100  # With fewer, the ratio would be mostly noise.
_DISCOUNT = 0.8  # A usual value for absolute discounting. Both texts get the same.
_MAX_MEMORISATION = 10


def measure_memorisation(backend: NetworkBackend, corpus: Ids, held_out: Ids) -> float:
    """Return how much more a token would cost in new text than in the corpus, as a fraction."""
    model = backend.model
    if not model.counts:
        return 0.0
    if model.log_z_head:
        method = LogZMethod("learnt")
    else:
        method = LogZMethod("shortlist", shortlist_size=SHORTLIST_SIZE)
    scorer = LeaveOneOut(backend, method, "line")
    corpus_ratio = _cost_ratio(scorer, corpus)
    if corpus_ratio is None:
        return 0.0
    held_out_ratio = _cost_ratio(scorer, held_out)
    if held_out_ratio is None:
        return 0.0
    return float(np.clip(held_out_ratio / corpus_ratio - 1, 0, _MAX_MEMORISATION))


def _cost_ratio(scorer: LeaveOneOut, text: Ids) -> float | None:
    """Return ratio(text) on a sample of it, or None if too few of its tokens count."""
    vocabulary = scorer.backend.model.vocabulary
    ids = _sample_lines(text, vocabulary.end_id)
    line_ends = np.flatnonzero(ids == vocabulary.end_id) + 1
    log_probs, counts = scorer.leave_out_batch(ids, line_ends, np.zeros(1, np.intp))
    is_measured = counts.ngram_count[-1] == 0
    if is_measured.sum() < _MIN_MEASURED_TOKENS:
        return None
    count_probs = _absolute_discounting(counts, vocabulary.unigram()[vocabulary.replace_oov(ids)])
    ratio: float = log_probs[is_measured].sum() / np.log(count_probs[is_measured]).sum()
    return ratio


def _absolute_discounting(counts: TokenCounts, unigram_probs: Doubles) -> Doubles:
    """Return each token's probability under the counts alone, from the shortest context up.

    p(w | context) = (max(c(w) - D, 0) + (D · successors + pruned) · p(w | shorter)) / Σ c
    """
    probs = unigram_probs
    for count, repeats, num_successors, pruned in counts.array.swapaxes(0, 1).astype(float):
        mass = (count - _DISCOUNT).clip(0) + (_DISCOUNT * num_successors + pruned) * probs
        total = repeats + num_successors + pruned
        probs = np.where(num_successors > 0, mass / total.clip(1), probs)
    return probs


def _sample_lines(ids: Ids, end_id: int) -> Ids:
    """Return lines from all over a text. They are whole, unless they are very long."""
    stride = max(len(ids) // _NUM_SAMPLES, _SAMPLE_TOKENS)
    search_length = min(stride, 5 * _SAMPLE_TOKENS)
    samples = []
    for start in range(0, len(ids), stride):
        region = ids[start : start + search_length]
        line_ends = np.flatnonzero(region == end_id) + 1
        if len(line_ends) > 1:
            first_whole_line = line_ends[0]
            long_enough = line_ends.searchsorted(first_whole_line + _SAMPLE_TOKENS)
            stop = line_ends[min(long_enough, len(line_ends) - 1)]
            samples.append(region[first_whole_line:stop])
        else:
            samples.append(np.append(region[:_SAMPLE_TOKENS], np.int32(end_id)))
    return np.concatenate(samples)

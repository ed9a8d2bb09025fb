"""The document cache: a document's recent words, pairs and triples, mixed with any model.

    P(w | h) = (p(w | h) + Σ_j odds_j · m_j(w | h)) / (1 + Σ_j odds_j)

p is the model. Each of the four components m_j is a relative frequency in the document so far, with
counts that fade as they age: words that fade quickly, and words, pairs and triples that fade
slowly. The odds depend only on the history, so P still sums to one. To users it is one part of "the
memory". The other part is the history cache, inside the gate.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Doubles, Floats, Ids, Integers
from nce_lm.base.workers import batched_by_size

# The tokens that can affect a score. The running means look further back than the counts do.
CACHE_REACH = core.CACHE_WINDOW + 1024
# The most tokens that the core reports on in one segment, after reading those before them.
_SEGMENT_TOKENS = core.MAX_CACHE_SEGMENT - CACHE_REACH

# [components, features]: ln odds_j is this row's product with `CacheStatistics.features`. The same
# weights serve every model. scripts/fit-memory fitted them to `books` and `ptb`.
ODDS_WEIGHTS = np.array(
    [
        [0.016, 0.125, 0.125, 1.87, -0.404, -0.017],
        [0.33, -0.055, -0.051, 1.898, -0.372, 0.105],
        [-1.262, 0.282, 0.376, 1.67, 0.1, 0.215],
        [1.46, 2.146, -3.359, 1.306, 5.781, 0.18],
    ],
    np.float32,
)
_NUM_COMPONENTS = len(ODDS_WEIGHTS)
_STATISTICS_PER_TOKEN = 2 * _NUM_COMPONENTS + 2  # The first four fields of `CacheStatistics`.
_MAX_SURPRISAL = 15  # In nats. One very unlikely token should not sway the odds.
_MIN_LOG_PROB = -700  # Below this, exp() would be 0 even in float64.


class CacheStatistics(NamedTuple):
    """What the cache knew just before each of some tokens."""

    probs: Floats  # [components, tokens]: m_j of the token
    context_counts: Floats  # [components, tokens]: the faded count of the context, or 0 if unseen
    recent_help: Floats  # [tokens]: a running mean of how much the cached words have explained
    recent_repeats: Floats  # [tokens]: a running mean of how many triples had come before
    previous_surprisals: Floats  # [tokens]: -ln p of the token before, under the model

    def features(self) -> list[float | Floats]:
        """Return the inputs of the odds. Each can be broadcast to [components, tokens]."""
        return [
            1,
            np.log(self.context_counts + 1e-9),
            np.log1p(self.context_counts),
            np.log(self.recent_help + 0.01),
            self.recent_repeats,
            np.minimum(self.previous_surprisals, _MAX_SURPRISAL),
        ]


class _Segment(NamedTuple):
    """Part of a document, as three positions in the text, in the order that the core takes them."""

    read_from: int  # The tokens from here on fill the cache.
    report_from: int  # The tokens from here on get statistics.
    stop: int


def mix_in_cache(
    ids: Ids,
    log_probs: Doubles,
    document_starts: Integers,
    unk_id: int,
    spelling_log_probs: Doubles,
    num_earlier: int = 0,
) -> Doubles:
    """Given each token's ln p under the model, return its ln P with the cache.

    To the cache an unknown word is <unk>, so the cost of its spelling is set aside and added back.
    The first `num_earlier` tokens only fill the cache, and are left out of the result.
    """
    known_ids = np.where(ids < 0, unk_id, ids)
    model_log_probs = log_probs - spelling_log_probs
    mixed = np.zeros(len(ids))
    for positions, cache in cache_statistics(
        known_ids, model_log_probs, document_starts, num_earlier
    ):
        weights_by_feature = ODDS_WEIGHTS.T[:, :, None]
        terms = zip(weights_by_feature, cache.features(), strict=True)
        log_odds = sum(weights * feature for weights, feature in terms)
        has_seen_context = cache.context_counts > 0
        odds = np.exp(log_odds) * has_seen_context
        model_probs = np.exp(model_log_probs[positions].clip(_MIN_LOG_PROB))
        numerators = model_probs + (odds * cache.probs).sum(0)
        mixed[positions] = np.log(numerators / (1 + odds.sum(0)))
    mixed += spelling_log_probs
    return mixed[num_earlier:]


def cache_statistics(
    ids: Ids, log_probs: Doubles, document_starts: Integers, num_earlier: int = 0
) -> Iterator[tuple[slice, CacheStatistics]]:
    """Yield the positions and statistics of some tokens at a time, after the first `num_earlier`.

    The ids must all be in the vocabulary, and `log_probs` are the model's.
    """
    ids = np.ascontiguousarray(ids, np.int32)
    probs = np.exp(log_probs, dtype=np.float32)
    # A document's first token gets a meaningless value, but its cache is empty and has no weight.
    previous_surprisals = np.roll(-log_probs, 1).astype(np.float32)
    segments = _cut_into_segments([*document_starts.tolist(), len(ids)], num_earlier)
    for batch in batched_by_size(segments, _num_reported, _SEGMENT_TOKENS // 2):
        positions = slice(batch[0].report_from, batch[-1].stop)
        flat = core.compute_cache_statistics(ids, probs, np.array(batch))
        rows = flat.reshape(-1, _STATISTICS_PER_TOKEN).T.copy()
        statistics = CacheStatistics(
            probs=rows[:_NUM_COMPONENTS],
            context_counts=rows[_NUM_COMPONENTS : 2 * _NUM_COMPONENTS],
            recent_help=rows[-2],
            recent_repeats=rows[-1],
            previous_surprisals=previous_surprisals[positions],
        )
        yield positions, statistics


def _cut_into_segments(document_boundaries: list[int], first_reported: int) -> Iterator[_Segment]:
    for document_start, document_stop in pairwise(document_boundaries):
        for start in range(max(document_start, first_reported), document_stop, _SEGMENT_TOKENS):
            read_from = max(document_start, start - CACHE_REACH)
            yield _Segment(read_from, start, min(start + _SEGMENT_TOKENS, document_stop))


def _num_reported(segment: _Segment) -> int:
    return segment.stop - segment.report_from

"""Scores documents: runs of lines in which each line depends on those before it.

The earlier lines can count in two ways. The network may read on from line to line, and the
document cache favours the words that have come lately.
"""

from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Doubles, Ids, Indices
from nce_lm.config.schema import Context
from nce_lm.lm.backends.base import LogZMethod
from nce_lm.lm.model import ScoringModel
from nce_lm.lm.scoring.document_cache import CACHE_REACH, mix_in_cache
from nce_lm.lm.scoring.plain import TokenScorer

# To go on with a document from the batch before, the network first reads this many tokens again.
_WARM_UP_TOKENS = 1024

_ONE_DOCUMENT = np.zeros(1, np.intp)


def network_context(model: ScoringModel, context: Context) -> Context:
    """Return how far back the network reads when the user asks for that context.

    In a stream, a model with a document cache lets its network read as it did in training. So one
    that was trained on lines reads each line by itself, and leaves the rest to the cache.
    """
    settings = model.config.model
    if context == "stream" and settings.memory:
        return settings.context
    return context


def uses_document_cache(model: ScoringModel, context: Context, is_allowed: bool = True) -> bool:
    """Return whether the document cache is mixed in when the user asks for that context."""
    return bool(context == "stream" and is_allowed and model.config.model.memory)


class StreamScores(NamedTuple):
    """Each token's log-probability, with the document cache if that is used, and without it."""

    log_probs: Doubles
    without_document_cache: Doubles


class RecordStreamScorer:
    """Scores each record as a document of its own. Threads may share it."""

    def __init__(
        self,
        score_tokens: TokenScorer,
        model: ScoringModel,
        method: LogZMethod,
        uses_document_cache: bool,
    ) -> None:
        self.score_tokens = score_tokens
        self.model = model
        self.method = method
        self.uses_document_cache = uses_document_cache

    def __call__(self, ids: Ids, record_boundaries: Indices) -> StreamScores:
        document_starts = record_boundaries[:-1]
        log_probs = self.score_tokens(ids, record_boundaries[1:], document_starts)
        return StreamScores(self.add_cache(ids, log_probs, document_starts), log_probs)

    def add_cache(
        self, ids: Ids, log_probs: Doubles, document_starts: Indices, num_earlier: int = 0
    ) -> Doubles:
        """Return the final log-probabilities of all but the first `num_earlier` tokens."""
        if not self.uses_document_cache:
            return log_probs[num_earlier:]
        unk_id = self.model.vocabulary.unk_id
        spelling = self.method.spelling_log_probs(ids)
        return mix_in_cache(ids, log_probs, document_starts, unk_id, spelling, num_earlier)


class FileStreamScorer:
    """Scores everything that it is given, call after call, as one document. One thread uses it."""

    def __init__(self, records: RecordStreamScorer) -> None:
        self._records = records
        self._network_reads_on = network_context(records.model, "stream") == "stream"
        # The end of the document so far, with its log-probabilities without the cache.
        self._earlier_ids: Ids = np.zeros(0, np.int32)
        self._earlier_log_probs: Doubles = np.zeros(0)

    def __call__(self, ids: Ids, record_boundaries: Indices) -> StreamScores:
        log_probs = self._score_after_warm_up(ids, record_boundaries[1:])
        num_earlier = len(self._earlier_ids)
        all_ids = np.append(self._earlier_ids, ids)
        all_log_probs = np.append(self._earlier_log_probs, log_probs)
        self._earlier_ids = all_ids[-CACHE_REACH:]
        self._earlier_log_probs = all_log_probs[-CACHE_REACH:].copy()
        with_cache = self._records.add_cache(all_ids, all_log_probs, _ONE_DOCUMENT, num_earlier)
        return StreamScores(with_cache, log_probs)

    def _score_after_warm_up(self, ids: Ids, record_ends: Indices) -> Doubles:
        score_tokens = self._records.score_tokens
        warm_up = self._earlier_ids[-_WARM_UP_TOKENS:]
        if not self._network_reads_on or len(warm_up) == 0:
            return score_tokens(ids, record_ends, _ONE_DOCUMENT)
        record_ends = len(warm_up) + np.append(0, record_ends)  # The warm-up is one more record.
        return score_tokens(np.append(warm_up, ids), record_ends, _ONE_DOCUMENT)[len(warm_up) :]

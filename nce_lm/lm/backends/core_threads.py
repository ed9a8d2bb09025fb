"""Cuts a text into spans for the core, so that every thread has work and no call takes long.

All the threads usually score one span together, each taking a part of it. A thread whose part
begins inside a history must first read that history from its start. So where a stream has many
short documents, each thread takes whole documents instead.
"""

import math
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from nce_lm import core
from nce_lm.base.arrays import Ids
from nce_lm.base.workers import batched_by_size, map_with_thread_each

Result = TypeVar("Result")

# The work for a thread, in multiplications. Less is not worth a thread, and more in one call would
# keep Ctrl-C waiting.
_MIN_WORK = 3e7
_MAX_WORK = 2e10
# The core takes this many tokens together, and a thread gets at most so many such chunks at once.
_CHUNK_TOKENS = 256
_MAX_CHUNKS = 1024

# As a `history_start`, it tells the core that each line is a history of its own.
_EACH_LINE = -1


class Span(NamedTuple):
    """Consecutive tokens of a text, from `start` up to `stop`."""

    start: int
    stop: int
    history_start: int  # Where their one history starts in the text, or `_EACH_LINE`.

    @property
    def positions(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def continues(self) -> bool:
        """Whether it follows another span of the same document, or of the same text of lines.

        Each scorer then has the recurrent state from the end of its part of that span. To reach
        its new part, it reads on from there, and never from further back.
        """
        first_span_start = 0 if self.history_start == _EACH_LINE else self.history_start
        return self.start > first_span_start


def count_threads(num_tokens: int, cost_per_token: int, max_threads: int) -> int:
    """Return how many threads are worth starting for that many tokens."""
    return int(min(max_threads, 1 + num_tokens * cost_per_token / _MIN_WORK))


def map_over_spans(
    function: Callable[[list[core.Scorer], Ids, Span], Result],
    scorers: list[core.Scorer],
    ids: Ids,
    document_starts: list[int] | None,
    cost_per_token: int,
) -> Iterator[Result]:
    """Cut the ids into spans, and yield `function(some of the scorers, ids, span)` for each.

    A `core.Scorer` runs the model in one thread, so there is one for each thread. Each document
    is one history or, if `document_starts` is None, each line is.
    """
    num_threads = len(scorers)
    chunks_per_thread = min(math.ceil(_MAX_WORK / cost_per_token / _CHUNK_TOKENS), _MAX_CHUNKS)
    span_tokens = num_threads * chunks_per_thread * _CHUNK_TOKENS

    def score_documents(team: list[core.Scorer], boundaries: list[int]) -> Iterator[Result]:
        for document_start, document_stop in pairwise(boundaries):
            history_start = _EACH_LINE if document_starts is None else document_start
            for start in range(document_start, document_stop, span_tokens):
                stop = min(start + span_tokens, document_stop)
                yield function(team, ids, Span(start, stop, history_start))

    if document_starts is None:
        yield from score_documents(scorers, [0, len(ids)])
        return
    for boundaries in _group_documents([*document_starts, len(ids)], span_tokens):
        tokens_per_thread = (boundaries[-1] - boundaries[0]) / num_threads
        has_long_document = max(np.diff(boundaries)) > tokens_per_thread / 2
        if has_long_document:
            yield from score_documents(scorers, boundaries)
        else:
            portions = _divide_evenly(boundaries, num_threads)
            tasks = [
                score_documents([scorer], portion)
                for scorer, portion in zip(scorers, portions, strict=True)
            ]
            # A generator does nothing until `list` runs it, which happens in its own thread.
            yield from chain.from_iterable(map_with_thread_each(list, tasks))


def _group_documents(boundaries: list[int], num_tokens: int) -> Iterator[list[int]]:
    """Yield the boundaries of consecutive documents that together have about that many tokens."""
    documents = (range(start, stop) for start, stop in pairwise(boundaries))
    for group in batched_by_size(documents, len, num_tokens):
        yield [group[0].start, *(document.stop for document in group)]


def _divide_evenly(boundaries: list[int], num_portions: int) -> list[list[int]]:
    """Divide documents into portions of about equal length, and return each one's boundaries."""
    ideal_cuts = np.linspace(boundaries[0], boundaries[-1], num_portions + 1)
    cuts = np.searchsorted(boundaries, ideal_cuts)
    return [boundaries[first : last + 1] for first, last in pairwise(cuts)]

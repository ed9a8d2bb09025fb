"""A best-first search for the likeliest words that subwords can spell.

A prefix is the first few tokens of a word, and its cost is its negated log-probability. One queue
holds both prefixes and finished words, cheapest first. A further token can only add to a cost, so a
word that reaches the front is likelier than any word that is still to be found.

The search knows nothing about words. Its caller supplies a `Visit` function, which is called for
each prefix in turn, and which calls `add_word` and `add_extensions` as it sees fit.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Indices
from nce_lm.lm.backends.base import State
from nce_lm.lm.decoding.states import TokenIds

# The tokens that may extend a prefix, cheapest first: the longer prefix's cost, and the token's id.
Extensions = Iterator[tuple[float, int]]
# Takes the cost of a prefix, the model's state before its last token, and the prefix.
Visit = Callable[[float, State, TokenIds], None]

# Few of a prefix's extensions are ever visited, so they are sorted in batches, as they are needed.
_FIRST_BATCH_SIZE = 16
_BATCH_GROWTH = 8


class _Prefix(NamedTuple):
    """A prefix that is still to be visited."""

    visit: Visit
    state: State  # The model's state before the last token.
    ids: TokenIds
    siblings: Extensions  # The costlier tokens that could stand in place of the last one.


class BestFirstSearch:
    """A queue of prefixes and words. Fill it by `add_extensions`, and then read `words`."""

    def __init__(self) -> None:
        # A heap of costs, serial numbers that break ties, and words or prefixes.
        self._queue: list[tuple[float, int, str | _Prefix]] = []
        self._serial_numbers = itertools.count()

    @property
    def is_exhausted(self) -> bool:
        """Whether nothing is left to try."""
        return not self._queue

    def add_extensions(
        self, visit: Visit, state: State, prefix: TokenIds, extensions: Extensions
    ) -> None:
        """Add the tokens that may follow a prefix. `state` is the model's state after the prefix.

        Only the cheapest joins the queue now. The next one joins it when that one leaves.
        """
        cheapest = next(extensions, None)
        if cheapest is not None:
            cost, token_id = cheapest
            entry = _Prefix(visit, state, (*prefix, token_id), extensions)
            heapq.heappush(self._queue, (cost, next(self._serial_numbers), entry))

    def add_word(self, cost: float, word: str) -> None:
        """Add a finished word, which `words` will yield when nothing cheaper is left."""
        heapq.heappush(self._queue, (cost, next(self._serial_numbers), word))

    def words(self, patience: int) -> Iterator[tuple[str, float]]:
        """Yield distinct words with their probabilities, likeliest first.

        The search gives up if it would need `patience` steps to get from one word to the next.
        """
        seen_words = {""}  # The empty word is never yielded.
        steps = 1  # Since the last word, including the step that is about to be taken.
        while self._queue and steps < patience:
            cost, _, entry = heapq.heappop(self._queue)
            if isinstance(entry, str):
                if entry not in seen_words:
                    yield entry, math.exp(-cost)
                seen_words.add(entry)
                steps = 1
            else:
                # Its next cheapest sibling takes its place in the queue.
                self.add_extensions(entry.visit, entry.state, entry.ids[:-1], entry.siblings)
                entry.visit(cost, entry.state, entry.ids)
                steps += 1


def cheapest_first(cost: float, log_probs: NDArray[np.floating], allowed: Indices) -> Extensions:
    """Yield `cost - log_probs[id]` and `id` for each of the allowed ids, cheapest first."""
    num_yielded = 0
    while num_yielded < len(allowed):
        best = top_indices(log_probs[allowed], _FIRST_BATCH_SIZE + _BATCH_GROWTH * num_yielded)
        batch = allowed[best[num_yielded:]]
        costs = cost - log_probs[batch].astype(float)
        yield from zip(costs.tolist(), batch.tolist(), strict=True)
        num_yielded += len(batch)


def top_indices(values: NDArray[np.floating], count: int) -> Indices:
    """Return the indices of the `count` highest values, highest first. Ties go to the earliest."""
    if count == 0:
        return np.zeros(0, np.intp)
    num_below = max(len(values) - count, 0)
    threshold = np.partition(values, num_below)[num_below]
    candidates = np.flatnonzero(values >= threshold)
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]

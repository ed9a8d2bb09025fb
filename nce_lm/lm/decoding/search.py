"""Finds the likeliest words among their spellings in subwords, best first."""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Indices
from nce_lm.lm.backends.base import State

# Costs, from the lowest, with their tokens.
Choices = Iterator[tuple[float, int]]
# Is given the cost of a prefix, the state before its last token, and the prefix.
Visit = Callable[[float, State, tuple[int, ...]], None]


class _Branch(NamedTuple):
    """A prefix that is still to be visited."""

    visit: Visit
    state: State  # before its last token
    ids: tuple[int, ...]
    alternatives: Choices  # to its last token


class Search:
    def __init__(self) -> None:
        # Each entry is a cost, a tie-break, and either a word or a prefix.
        self.queue: list[tuple[float, int, str | _Branch]] = []
        self._ties = count()

    def offer(self, visit: Visit, state: State, prefix: tuple[int, ...], choices: Choices) -> None:
        """Add the tokens that may follow a prefix, which has led to that state.

        `visit` will be called for each longer prefix when it has become the likeliest.
        """
        choice = next(choices, None)
        if choice:
            cost, token = choice
            branch = _Branch(visit, state, (*prefix, token), choices)
            heapq.heappush(self.queue, (cost, next(self._ties), branch))

    def found(self, cost: float, word: str) -> None:
        heapq.heappush(self.queue, (cost, next(self._ties), word))

    def words(self, patience: int) -> Iterator[tuple[str, float]]:
        """Yield words with their probabilities, until `patience` prefixes in a row give none."""
        seen = {""}
        tried = 1
        while self.queue and tried < patience:
            cost, _, entry = heapq.heappop(self.queue)
            if isinstance(entry, str):
                if entry not in seen:
                    yield entry, math.exp(-cost)
                seen.add(entry)
                tried = 1
            else:
                self.offer(entry.visit, entry.state, entry.ids[:-1], entry.alternatives)
                entry.visit(cost, entry.state, entry.ids)
                tried += 1


def choices_of(cost: float, log_probs: NDArray[np.floating], ids: Indices) -> Choices:
    """Most prefixes need only their first few, so the rest are sorted late."""
    done = 0
    while done < len(ids):
        best = ids[best_of(log_probs[ids], 16 + 8 * done)[done:]]
        yield from zip((cost - log_probs[best].astype(float)).tolist(), best.tolist(), strict=True)
        done += len(best)


def best_of(values: NDArray[np.floating], count: int) -> Indices:
    """The places of the highest, from the highest. Of equal ones, the first."""
    if not count:
        return np.zeros(0, np.intp)
    rank = max(len(values) - count, 0)
    places = np.flatnonzero(values >= np.partition(values, rank)[rank])
    return places[np.argsort(-values[places], kind="stable")[:count]]

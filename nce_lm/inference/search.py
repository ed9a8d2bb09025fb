"""Finds the likeliest words among their spellings in subwords, best first."""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
from numpy.typing import NDArray

from nce_lm.arrays import Places
from nce_lm.inference.backend import State

# Costs, from the lowest, with their tokens.
Choices = Iterator[tuple[float, int]]


class Search:
    def __init__(self) -> None:
        # A cost, a tie-break, and either a word or the way to the next-best token of a prefix.
        self.queue: list[tuple[float, int, str | tuple[State, tuple[int, ...], Choices]]] = []
        self._ties = count()

    def offer(self, state: State, prefix: tuple[int, ...], choices: Choices) -> None:
        """The tokens that may follow a prefix, which has led to that state."""
        if choice := next(choices, None):
            entry = state, (*prefix, choice[1]), choices
            heapq.heappush(self.queue, (choice[0], next(self._ties), entry))

    def found(self, cost: float, word: str) -> None:
        heapq.heappush(self.queue, (cost, next(self._ties), word))

    def words(
        self, visit: Callable[[float, State, tuple[int, ...]], None], patience: int
    ) -> Iterator[tuple[str, float]]:
        """With their probabilities. `visit` gets each prefix, and the state before its last token.
        The search ends after so many in a row have given no word.
        """
        seen, tried = {""}, 0
        while self.queue and (tried := tried + 1) < patience:
            cost, _, entry = heapq.heappop(self.queue)
            if isinstance(entry, str):
                if entry not in seen:
                    yield entry, math.exp(-cost)
                tried, seen = 0, seen | {entry}
            else:
                state, ids, choices = entry
                self.offer(state, ids[:-1], choices)
                visit(cost, state, ids)


def choices_of(cost: float, log_probs: NDArray[np.floating], ids: Places) -> Choices:
    """Most prefixes need only their first few, so the rest are sorted late."""
    done = 0
    while done < len(ids):
        best = ids[best_of(log_probs[ids], 16 + 8 * done)[done:]]
        yield from zip((cost - log_probs[best].astype(float)).tolist(), best.tolist(), strict=True)
        done += len(best)


def best_of(values: NDArray[np.floating], count: int) -> Places:
    """The places of the highest, from the highest. Of equal ones, the first."""
    if not count:
        return np.zeros(0, np.intp)
    rank = max(len(values) - count, 0)
    places = np.flatnonzero(values >= np.partition(values, rank)[rank])
    return places[np.argsort(-values[places], kind="stable")[:count]]

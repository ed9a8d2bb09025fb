"""Chooses among hypotheses by a weighted sum, and fits its weights to the fewest errors."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Doubles, Indices, Integers

# Of the choice, against how much the totals vary within a list. At 0 the errors are simply counted.
_SOFT, _HARD = (0.3, 0.1), (0.03, 0.0)
_LUCK = 0.005  # of the errors
_FIRST_WEIGHTS = 2.0 ** np.arange(-6, 7)
_FIRST_BONUSES = 0, -1, 1, -4, 4
_STEPS = 2.0 ** -np.arange(8)
_MOST_MOVES = 50  # of one size
_FIGURES = 4  # in a weight, so that it can be typed


class Lists:
    """Hypotheses in any order. A total is the own score plus the features times the weights."""

    def __init__(self, utterances: Indices, own_scores: Doubles, features: Doubles) -> None:
        self.own_scores, self._features = own_scores, features
        self._order = utterances.argsort(kind="stable")
        self._sizes = np.bincount(utterances)
        self._starts = self._sizes.cumsum() - self._sizes

    def totals(self, weights: Doubles) -> Doubles:
        return self.own_scores + self._features @ weights

    def best(self, weights: Doubles) -> Indices:
        return self.highest(self.totals(weights))

    def highest(self, values: NDArray[np.number]) -> Indices:
        """For each utterance, its first hypothesis that has the highest value."""
        (places,) = np.nonzero(self._below_best(values[self._order]) == 0)
        return np.asarray(self._order[places[places.searchsorted(self._starts)]])

    def fit(self, errors: Integers, given: Sequence[float | None]) -> Doubles:
        """Those that are None. The last feature is the length, and only its weight may be negative.

        The count of errors is a rough staircase, whose lowest step is partly luck. So the search
        begins on the errors that a soft choice would make, and hardens it by degrees. If that
        gains no more than luck would, the soft weights stay, since they do better on other sets.
        """
        is_free, none = np.array([x is None for x in given]), np.array([x or 0.0 for x in given])
        spreads = np.array([self._spread(x) for x in (self.own_scores, *self._features.T)])
        units = is_free * (spreads[0] or 1) / np.where(spreads[1:], spreads[1:], np.inf)
        if not units.any():
            return none
        losses = {x: partial(self._expected, errors[self._order], x) for x in _SOFT + _HARD}
        firsts = (
            none + units * size * np.append(np.ones(len(units) - 1), bonus / 4)
            for size, bonus in product(_FIRST_WEIGHTS, _FIRST_BONUSES)
        )
        weights = min(firsts, key=losses[_SOFT[-1]])
        units *= max((abs(weights) / np.where(units, units, np.inf)).max(), _FIRST_WEIGHTS[0])
        found, counted = [], losses[0]
        for temperatures in (_SOFT, _HARD):
            for temperature in temperatures:
                weights = _descend(losses[temperature], weights, units)
            rounded = np.where(is_free, [float(f"{x:.{_FIGURES}g}") for x in weights], weights)
            found.append(min(none, rounded, weights, key=counted))
        soft, hard = found
        return hard if counted(hard) < (1 - _LUCK) * counted(soft) else soft

    def _expected(self, errors: Integers, temperature: float, weights: Doubles) -> float:
        """The errors are in the lists' order."""
        below = self._below_best(self.totals(weights)[self._order])
        if not (scale := -temperature * below.mean()):
            (places,) = np.nonzero(below == 0)
            return float(errors[places[places.searchsorted(self._starts)]].sum())
        chances = np.exp(below / scale)
        sums = (np.add.reduceat(x, self._starts) for x in (chances * errors, chances))
        return float(np.divide(*sums).sum())

    def _below_best(self, ordered: NDArray[np.number]) -> Doubles:
        below: Doubles = ordered - np.maximum.reduceat(ordered, self._starts).repeat(self._sizes)
        return below

    def _spread(self, values: Doubles) -> float:
        return float(-self._below_best(values[self._order]).mean())


def _descend(loss: Callable[[Doubles], float], weights: Doubles, units: Doubles) -> Doubles:
    """A pattern search, along each free weight and each pair of them, in ever smaller steps."""
    axes = np.diag(units)[units > 0]
    moves = np.array([*axes, *(a + x * b for a, b in combinations(axes, 2) for x in (1, -1))])
    floors = np.where(units > 0, 0, -np.inf)
    floors[-1], lowest = -np.inf, loss(weights)
    for step in _STEPS:
        for _ in range(_MOST_MOVES):
            trials = np.maximum(weights + step * np.vstack([moves, -moves]), floors)
            losses = np.array([loss(trial) for trial in trials])
            if not losses.min() < lowest - 1e-4:
                break
            weights, lowest = trials[losses.argmin()], losses.min()
    return weights

"""Chooses each utterance's best hypothesis by a weighted sum, and fits the weights to the errors.

    total = decoder's score + features · weights

The number of errors is a rough staircase in the weights, whose lowest step is partly luck. So the
fit starts on a smooth stand-in: the expected errors of a *soft choice*, which picks a hypothesis
with a probability proportional to

    exp((total - best total) / (temperature * spread))

where the *spread* is the mean, over all hypotheses, of how far the total is below its utterance's
best. The temperature is then lowered by degrees to 0, where the errors are simply counted.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from nce_lm.base.arrays import Booleans, Doubles, Indices, Integers

_SOFT_TEMPERATURES = (0.3, 0.1)
_HARD_TEMPERATURES = (0.03, 0.0)
# The hard weights are used only if they save over this fraction of the errors, since less may be
# luck. Fitted on half of a development set, soft weights did better on the other half.
_MIN_GAIN = 0.005
_SIGNIFICANT_DIGITS = 4  # A fitted weight is rounded to so many, so that it can be typed.

# The search starts from the best point of a grid. All the models' weights have one of these sizes,
# and the word bonus has that size times one of these ratios. Both are in units of `_weight_scales`.
_GRID_SIZES = 2.0 ** np.arange(-6, 7)
_GRID_BONUS_RATIOS = (0, -0.25, 0.25, -1, 1)

_STEP_SIZES = 2.0 ** -np.arange(8)
_MAX_MOVES_PER_STEP_SIZE = 50
_MIN_IMPROVEMENT = 1e-4  # A move must save more than so many expected errors.


class NbestLists:
    """The hypotheses of all utterances as arrays, in any order."""

    def __init__(self, utterances: Indices, decoder_scores: Doubles, features: Doubles) -> None:
        """Take each hypothesis's utterance, numbered from 0, and its score from the decoder.

        `features` is [hypotheses, weights]: each model's log-probability, and then the length.
        """
        self.decoder_scores = decoder_scores
        self._features = features
        # An array is *grouped* if it is in this order, which puts each utterance's hypotheses
        # together. Each group's size and start follow.
        self._order = utterances.argsort(kind="stable")
        self._group_sizes = np.bincount(utterances)
        self._group_starts = self._group_sizes.cumsum() - self._group_sizes

    def totals(self, weights: Doubles) -> Doubles:
        """Return each hypothesis's total."""
        return self.decoder_scores + self._features @ weights

    def best(self, weights: Doubles) -> Indices:
        """Return the index of each utterance's hypothesis with the highest total."""
        return self.argmax(self.totals(weights))

    def first(self) -> Indices:
        """Return the index of each utterance's first hypothesis."""
        return np.asarray(self._order[self._group_starts])

    def argmax(self, values: NDArray[np.number]) -> Indices:
        """Return the index of each utterance's first hypothesis that has its highest value."""
        margins = self._margins(values[self._order])
        return self._order[self._first_maxima(margins)]

    def fit(self, errors: Integers, given: Sequence[float | None]) -> Doubles:
        """Return the weights that give the fewest errors, given each hypothesis's number of them.

        `given` has each weight that is fixed, and None for each that is to be fitted. A fitted
        weight is never negative, except for the last, which is the word bonus.
        """
        is_free = np.array([weight is None for weight in given])
        origin = np.array([weight or 0.0 for weight in given])  # The free weights are 0 here.
        scales = self._weight_scales(is_free)
        if not scales.any():
            return origin
        expected_errors = partial(self._expected_errors, errors[self._order])
        count_errors = partial(expected_errors, 0.0)

        def anneal(weights: Doubles, temperatures: Sequence[float]) -> Doubles:
            for temperature in temperatures:
                weights = _pattern_search(partial(expected_errors, temperature), weights, steps)
            return weights

        def simplify(weights: Doubles) -> Doubles:
            """Return zeros or rounded weights in their place, unless that adds errors."""
            rounded = [float(f"{weight:.{_SIGNIFICANT_DIGITS}g}") for weight in weights]
            return min(origin, np.where(is_free, rounded, weights), weights, key=count_errors)

        start = min(_grid(origin, scales), key=partial(expected_errors, _SOFT_TEMPERATURES[-1]))
        steps = _first_steps(start, scales)
        soft = anneal(start, _SOFT_TEMPERATURES)
        hard = anneal(soft, _HARD_TEMPERATURES)
        soft = simplify(soft)
        hard = simplify(hard)
        return hard if count_errors(hard) < (1 - _MIN_GAIN) * count_errors(soft) else soft

    def _weight_scales(self, is_free: Booleans) -> Doubles:
        """Return the weight at which each feature has the same spread as the decoder's scores.

        It is 0 for a weight that is fixed, or whose feature is the same within every utterance.
        """
        decoder_spread = self._spread(self.decoder_scores) or 1.0
        scales = np.zeros(len(is_free))
        for index, feature in enumerate(self._features.T):
            spread = self._spread(feature)
            if is_free[index] and spread:
                scales[index] = decoder_spread / spread
        return scales

    def _expected_errors(
        self, grouped_errors: Integers, temperature: float, weights: Doubles
    ) -> float:
        """Return the expected number of errors in all utterances under the soft choice."""
        margins = self._margins(self.totals(weights)[self._order])
        spread = -margins.mean()
        if temperature * spread == 0:
            return float(grouped_errors[self._first_maxima(margins)].sum())
        odds = np.exp(margins / (temperature * spread))
        weighted_errors = np.add.reduceat(odds * grouped_errors, self._group_starts)
        total_odds = np.add.reduceat(odds, self._group_starts)
        return float((weighted_errors / total_odds).sum())

    def _margins(self, grouped_values: NDArray[np.number]) -> Doubles:
        """Return each value minus the highest in its group, which is 0 or less."""
        maxima = np.maximum.reduceat(grouped_values, self._group_starts)
        margins: Doubles = grouped_values - maxima.repeat(self._group_sizes)
        return margins

    def _first_maxima(self, margins: Doubles) -> Indices:
        """Return the grouped index of each group's first hypothesis whose margin is 0."""
        maxima = np.flatnonzero(margins == 0)
        return np.asarray(maxima[maxima.searchsorted(self._group_starts)])

    def _spread(self, values: Doubles) -> float:
        return float(-self._margins(values[self._order]).mean())


def _grid(origin: Doubles, scales: Doubles) -> list[Doubles]:
    """Return the points from which the search may start."""
    num_models = len(scales) - 1
    points = []
    for size, bonus_ratio in product(_GRID_SIZES, _GRID_BONUS_RATIOS):
        direction = np.append(np.ones(num_models), bonus_ratio)
        points.append(origin + scales * size * direction)
    return points


def _first_steps(start: Doubles, scales: Doubles) -> Doubles:
    """Return each weight's first step: its scale, times the size of the starting point."""
    can_move = scales > 0
    size = (np.abs(start[can_move]) / scales[can_move]).max()
    steps: Doubles = scales * max(size, _GRID_SIZES[0])
    return steps


def _pattern_search(loss: Callable[[Doubles], float], weights: Doubles, steps: Doubles) -> Doubles:
    """Return weights near those with a lower loss. A weight whose step is 0 stays as it is.

    It tries a step each way along every axis, and along the diagonals of every pair of axes. It
    takes the best of those moves for as long as one helps, and then halves the steps.
    """
    axes = np.diag(steps)[steps > 0]
    forward_moves = list(axes)
    for first, second in combinations(axes, 2):
        forward_moves += [first + second, first - second]
    moves = np.vstack([forward_moves, np.negative(forward_moves)])
    lower_limits = np.where(steps > 0, 0, -np.inf)
    lower_limits[-1] = -np.inf  # The word bonus may be negative.

    lowest_loss = loss(weights)
    for step_size in _STEP_SIZES:
        for _ in range(_MAX_MOVES_PER_STEP_SIZE):
            trials = np.maximum(weights + step_size * moves, lower_limits)
            losses = np.array([loss(trial) for trial in trials])
            is_improvement = losses.min() < lowest_loss - _MIN_IMPROVEMENT
            if not is_improvement:
                break
            weights = trials[losses.argmin()]
            lowest_loss = losses.min()
    return weights

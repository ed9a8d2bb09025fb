"""Minimises a smooth, convex function by L-BFGS, with a backtracking line search."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nce_lm.base.arrays import Array

_REMEMBERED_STEPS = 8
_MIN_DECREASE = 1e-4  # A step must gain this fraction of what the gradient promises.
_MAX_HALVINGS = 20
_TOLERANCE = 1e-6  # It stops at a step that lowers the loss by less than this fraction.


class _Step(NamedTuple):
    move: Array
    gradient_change: Array
    curvature: float  # The product of those two.


def minimise(
    loss_and_gradient: Callable[[Array], tuple[float, Array]], start: Array, max_iterations: int
) -> Array:
    """Return the point with the lowest loss that was found. It has the shape of `start`."""
    point = start
    loss, gradient = loss_and_gradient(point)
    history: deque[_Step] = deque(maxlen=_REMEMBERED_STEPS)
    for _ in range(max_iterations):
        move = -_divide_by_curvature(gradient, history)
        for _ in range(_MAX_HALVINGS):
            new_loss, new_gradient = loss_and_gradient(point + move)
            if new_loss <= loss + _MIN_DECREASE * np.vdot(gradient, move):
                break
            move /= 2
        else:
            return point

        point = point + move
        gradient_change = new_gradient - gradient
        curvature = float(np.vdot(move, gradient_change))
        if loss - new_loss <= _TOLERANCE * loss or curvature <= 0:
            return point
        history.append(_Step(move, gradient_change, curvature))
        loss, gradient = new_loss, new_gradient
    return point


def _divide_by_curvature(gradient: Array, history: deque[_Step]) -> Array:
    """Return the gradient times the inverse Hessian that the steps suggest: the two-loop rule."""
    if not history:
        return gradient / max(float(np.linalg.norm(gradient)), 1)
    result = gradient.copy()
    factors = []
    for step in reversed(history):
        factors.append(np.vdot(step.move, result) / step.curvature)
        result -= factors[-1] * step.gradient_change
    latest = history[-1]
    result *= latest.curvature / np.vdot(latest.gradient_change, latest.gradient_change)
    for step, factor in zip(history, reversed(factors), strict=True):
        result += (factor - np.vdot(step.gradient_change, result) / step.curvature) * step.move
    return result

"""The power laws that plans are made of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """A power law: `value`, times each quantity over its reference to its power, within bounds."""

    value: float
    powers: Mapping[str, tuple[float, float]]  # a reference and a power, for each quantity
    low: float = 0
    high: float = math.inf

    def __call__(self, **quantities: float) -> float:
        factors = ((quantities[name] / at) ** power for name, (at, power) in self.powers.items())
        return clamp(self.value * math.prod(factors), self.low, self.high)


def to_three_figures(values: Mapping[str, float]) -> dict[str, float]:
    return {key: float(f"{value:.3g}") for key, value in values.items()}


def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)

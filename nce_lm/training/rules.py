"""The power laws from which a plan takes its settings. `scripts/fit-plan` fits them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class PowerLaw:
    """A setting as a power law in some quantities, such as the size of the corpus.

        setting = value * product of (quantity / reference) ** power, clamped to [low, high]

    A value of 5 with the powers {"tokens": (1e6, -0.7)} gives 5 at a million tokens, then less.
    """

    value: float  # when each quantity is at its reference
    powers: Mapping[str, tuple[float, float]]  # each quantity's reference, and then its power
    low: float = 0
    high: float = math.inf

    def __call__(self, **quantities: float) -> float:
        """Return the setting for those quantities. Any that it does not depend on are ignored."""
        factors = [
            (quantities[name] / reference) ** power
            for name, (reference, power) in self.powers.items()
        ]
        return clamp(self.value * math.prod(factors), self.low, self.high)


def round_to_three_figures(values: Mapping[str, float]) -> dict[str, float]:
    """Return the values rounded to three significant figures, so that config.yaml is readable."""
    return {key: float(f"{value:.3g}") for key, value in values.items()}


def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)

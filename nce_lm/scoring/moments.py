import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass
class Moments:
    """The mean and the standard deviation of values that come in batches."""

    count: int = 0
    _sum: float = 0.0
    _squares: float = 0.0

    def add(self, values: NDArray[np.float64]) -> None:
        self.count += len(values)
        self._sum += float(values.sum())
        self._squares += float(np.square(values).sum())

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(
            self.count + other.count, self._sum + other._sum, self._squares + other._squares
        )

    @property
    def mean(self) -> float:
        return self._sum / self.count

    @property
    def sd(self) -> float:
        return math.sqrt(max(self._squares / self.count - self.mean * self.mean, 0))

import math
import time

from nce_lm.config.schema import Config, seconds_in


class Budget:
    """How much of the training is done, by steps or by the clock: whichever is further on."""

    def __init__(self, plan: Config, epoch_steps: float, started: float, spent: float = 0) -> None:
        """A resumed run has `spent` some already, and `started` that much earlier."""
        epochs, limit = plan.train.epochs, plan.train.time
        self.steps = math.ceil(epochs * epoch_steps) if epochs else math.inf
        self.deadline = started + seconds_in(limit) if limit else math.inf
        self._interval = seconds_in(plan.runtime.checkpoint_every)
        self._spent_before, self._reserved = spent, 0.0
        self._began = self._saved = self._next_affordable = time.monotonic()

    def reserve(self, seconds: float) -> None:
        """Keeps time for the last checkpoint, given how long one has just taken."""
        self._reserved = max(self._reserved, 1.5 * seconds)
        self._saved = time.monotonic()
        self._next_affordable = self._saved + 15 * seconds

    def affords_validation(self) -> bool:
        """A time limit is for training, so a large model is validated less often under one."""
        return self.deadline == math.inf or time.monotonic() >= self._next_affordable

    def needs_checkpoint(self) -> bool:
        return time.monotonic() - self._saved >= self._interval

    def spent(self, steps: int) -> float:
        """From 0 to 1. Without a time limit, it does not depend on the clock."""
        available = self.deadline - self._reserved - self._began
        share = (time.monotonic() - self._began) / available if available > 0 else 1.0
        by_clock = 1.0 if share >= 1 else self._spent_before + (1 - self._spent_before) * share
        return min(1.0, max(steps / self.steps, by_clock))

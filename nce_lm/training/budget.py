import math
import time

from nce_lm.config.schema import Config, seconds_in
from nce_lm.training.costs import batch_tokens


class Budget:
    """How much of the training is done, by steps or by the clock: whichever is further on."""

    def __init__(self, plan: Config, corpus_tokens: int, started: float) -> None:
        epochs, limit = plan.train.epochs, plan.train.time
        self.steps = math.ceil(epochs * corpus_tokens / batch_tokens(plan)) if epochs else math.inf
        self.deadline = started + seconds_in(limit) if limit else math.inf
        self._reserved = 0.0
        self._began = self._next_affordable = time.monotonic()

    def reserve(self, seconds: float) -> None:
        """Keeps time for the last checkpoint, given how long one has taken."""
        self._reserved = max(self._reserved, 1.5 * seconds)
        self._next_affordable = time.monotonic() + 15 * seconds

    def affords_checkpoint(self) -> bool:
        """A time limit is for training, so a large model is saved less often under one."""
        return self.deadline == math.inf or time.monotonic() >= self._next_affordable

    def spent(self, steps: int) -> float:
        """From 0 to 1. Without a time limit, it does not depend on the clock."""
        available = self.deadline - self._reserved - self._began
        by_clock = (time.monotonic() - self._began) / available if available > 0 else 1.0
        return min(1.0, max(steps / self.steps, by_clock))

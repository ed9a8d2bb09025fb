"""Measures how much of a run's budget is spent.

A budget is a number of epochs, a time limit, or both. The learning rate is a function of the
fraction that is spent, so it reaches zero just as the budget ends, whichever limit comes first.
"""

import math
import time

from nce_lm.base import units
from nce_lm.config.schema import Config

# Even if starting up has used the whole time limit, training gets the smaller of these. Its first
# moments are worth far more than ending on time.
_GUARANTEED_FRACTION = 0.05
_GUARANTEED_SECONDS = 0.5

# Suppose that validating and saving a checkpoint takes t seconds. Training then ends this many
# times t before its deadline, to leave time for the last checkpoint.
_RESERVE_FACTOR = 1.5
# Where the clock may decide, validations are at least this many times t apart. They then take
# under 5% of a run.
_GAP_FACTOR = 20


class Budget:
    """The steps and the time that a run may use. All times are those of `time.monotonic`."""

    def __init__(
        self, plan: Config, epoch_steps: float, started: float, spent_earlier: float = 0
    ) -> None:
        """Start the clock, for a run that has `epoch_steps` steps in an epoch.

        The time limit counts from `started`. For a resumed run, that is moved back by the time that
        it has used, and `spent_earlier` is the fraction of its budget that has gone.
        """
        epochs = plan.train.epochs
        self._max_steps = math.ceil(epochs * epoch_steps) if epochs else math.inf
        time_limit = units.parse_duration(plan.train.time) if plan.train.time else math.inf
        self._deadline = started + time_limit
        self._guaranteed_seconds = min(_GUARANTEED_FRACTION * time_limit, _GUARANTEED_SECONDS)
        self._reserved_seconds = 0.0
        self._spent_earlier = spent_earlier
        self._checkpoint_interval = units.parse_duration(plan.runtime.checkpoint_every)

        now = time.monotonic()
        self._first_step_time = now
        self._last_checkpoint_time = now
        self._next_validation_time = now

    def fraction_spent(self, steps: int) -> float:
        """Return the fraction that is spent after that many steps, from 0 to 1.

        It is the greater of the fraction of the steps and the fraction of the time. Without a time
        limit it does not depend on the clock, so such a run can be repeated exactly.
        """
        return min(1.0, max(steps / self._max_steps, self._spent_by_clock()))

    def end_earlier(self, seconds: float) -> None:
        """Leave that much of a time limit for work that follows the training."""
        self._deadline -= seconds

    def record_checkpoint(self, seconds: float) -> None:
        """Note that a checkpoint has just been saved, and how long it took with its validation."""
        self._reserved_seconds = max(self._reserved_seconds, _RESERVE_FACTOR * seconds)
        self._last_checkpoint_time = time.monotonic()
        self._next_validation_time = self._last_checkpoint_time + _GAP_FACTOR * seconds

    def needs_checkpoint(self) -> bool:
        """Return whether `runtime.checkpoint_every` has passed since the last checkpoint."""
        return time.monotonic() - self._last_checkpoint_time >= self._checkpoint_interval

    def affords_validation(self) -> bool:
        """Return whether enough training has been done since the last checkpoint to justify one."""
        return time.monotonic() >= self._next_validation_time

    def _spent_by_clock(self) -> float:
        """Return the fraction of the budget that is spent, going by the time limit alone.

        It rises evenly from `spent_earlier` at this attempt's first step to 1 when training must
        end. With no time limit it stays at `spent_earlier`.
        """
        end = self._deadline - self._reserved_seconds
        available = max(end - self._first_step_time, self._guaranteed_seconds)
        elapsed = time.monotonic() - self._first_step_time
        if elapsed >= available:
            return 1.0
        return self._spent_earlier + (1 - self._spent_earlier) * (elapsed / available)

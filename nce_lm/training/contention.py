"""Warns if other programs are using the cores that training runs on.

A step's threads wait for each other. If one of them has no core, the rest stand idle too, so
training can be far slower than it would be with fewer threads.
"""

import time

from nce_lm.base.errors import log
from nce_lm.base.names import option
from nce_lm.devices.limits import seconds_kept_waiting
from nce_lm.devices.runtime import Runtime

# The warning comes if, over one interval, the main thread waited this much of the time for a core.
_INTERVAL_SECONDS = 10
_MAX_WAITING_FRACTION = 0.15


class ContentionAlarm:
    """Watches how long the main thread waits for a core, and warns at most once."""

    def __init__(self, runtime: Runtime) -> None:
        self._is_armed = runtime.is_cpu and runtime.threads > 1
        self._interval_start = time.monotonic()
        self._waited_before = seconds_kept_waiting()

    def check(self) -> None:
        """Judge the current interval if it is over. This is cheap enough to call often."""
        if not self._is_armed:
            return
        elapsed = time.monotonic() - self._interval_start
        if elapsed <= _INTERVAL_SECONDS:
            return
        waited = seconds_kept_waiting()
        if waited - self._waited_before > _MAX_WAITING_FRACTION * elapsed:
            log.warning(
                f"other work is using these cores. Fewer {option('--threads')} may be much faster."
            )
            self._is_armed = False
        self._interval_start = time.monotonic()
        self._waited_before = waited

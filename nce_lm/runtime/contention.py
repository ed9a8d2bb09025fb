import logging
import time

from nce_lm.runtime import hardware
from nce_lm.runtime.device import Runtime

log = logging.getLogger(__name__)


class ContentionAlarm:
    """Warns, once, if other work has the cores: threads that wait for each other crawl."""

    def __init__(self, runtime: Runtime) -> None:
        self._armed = runtime.is_cpu and runtime.threads > 1
        self._began, self._waited = time.monotonic(), hardware.seconds_kept_waiting()

    def check(self) -> None:
        if self._armed and (elapsed := time.monotonic() - self._began) > 10:
            waited = hardware.seconds_kept_waiting()
            if waited - self._waited > 0.15 * elapsed:
                log.warning("other work is using these cores. Fewer --threads may be much faster.")
                self._armed = False
            self._began, self._waited = time.monotonic(), waited

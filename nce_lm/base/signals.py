"""Catches the signals that ask a program to stop, so that it can save its work first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_stop_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Within the block, call `handle` with the number of any signal that asks the program to stop.

    Python lets only the main thread handle signals, so in any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier_handlers = {}
    for number in _stop_signals():
        earlier_handlers[number] = signal.signal(number, lambda caught, _frame: handle(caught))
    try:
        yield
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _stop_signals() -> list[signal.Signals]:
    # A scheduler such as Slurm can send SIGUSR1 shortly before a job's time is up.
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    if not is_under_nohup:
        numbers.append(signal.SIGHUP)
    return numbers

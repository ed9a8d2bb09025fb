"""Spreads work over processes and threads."""

import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import current_names, use_names

Item = TypeVar("Item")
Result = TypeVar("Result")

_work: Callable[[Any], Any]


class cached_property(functools.cached_property[Result]):  # noqa: TID251
    """Python 3.11's has one lock for all instances, which a fork can leave held for ever. With
    this one, threads that race all get the first value.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Result:  # type: ignore[override]
        if instance is None:
            return self  # type: ignore[return-value]
        value: Result = vars(instance).setdefault(self.attrname, self.func(instance))
        return value


def parallel_map(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Like `map`: in order, and reading only a few items ahead."""
    items = iter(items)
    first = list(islice(items, workers))
    if len(first) <= 1:
        yield from map(work, chain(first, items))
        return
    # A fork starts at once, and does not run the caller's script again as a spawn does.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(len(first), context, _start_worker, (work, current_names()))
    try:
        yield from _in_order(pool, _call, chain(first, items), 2 * workers)
    except BrokenProcessPool:
        raise NceLmError(
            "a worker process was killed, probably for lack of memory. Try fewer --threads."
        ) from None


def threaded_map(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = 0
) -> Iterator[Result]:
    """The same in threads, for work that lets go of the interpreter's lock."""
    yield from _in_order(_thread_pool(threads), work, items, ahead or threads)


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """A thread for each. None outlives the call, so a fork never finds a pool without its own."""
    if len(items) == 1:
        return [work(items[0])]
    with _thread_pool(len(items) - 1) as pool:
        others = pool.map(work, items[1:])
        return [work(items[0]), *others]


def batched_by_size(
    items: Iterable[Item], size_of: Callable[[Item], int], size: int
) -> Iterator[list[Item]]:
    """Groups small items, so that each trip to a worker is worth its cost."""
    batch: list[Item] = []
    total = 0
    for item in items:
        batch.append(item)
        total += size_of(item)
        if total >= size:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _in_order(
    pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """If the items fail, the earlier ones are still answered."""
    pending: deque[Future[Result]] = deque()
    submitted = (pool.submit(work, item) for item in items)
    try:
        while True:
            try:
                pending.extend(islice(submitted, ahead + 1 - len(pending)))
            except Exception:
                yield from (future.result() for future in pending)
                raise
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, initializer=use_names, initargs=(current_names(),))


def _start_worker(work: Callable[[Any], Any], names: Mapping[str, str] | None) -> None:
    global _work
    _work = work
    use_names(names)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):  # the parent's to handle
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The progress display's thread may have held a stream's lock at the fork, and flushing that
    # stream at exit would then wait for ever.
    sys.stdout = sys.stderr = os.fdopen(2, "w", closefd=False)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # a forked thread pool would hang
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)

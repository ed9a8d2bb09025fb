"""Maps a function over items in a pool of processes or of threads.

Results come in the items' order. Unlike `Executor.map`, the lazy functions here read only a few
items ahead, so the items may be a stream that does not fit in RAM.
"""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import chain, islice, repeat
from typing import Any, TypeVar

from nce_lm.base.errors import NceLmError
from nce_lm.base.names import current_names, option, use_names

Item = TypeVar("Item")
Result = TypeVar("Result")

# In a worker process, this is the function that it applies. It is handed over once, and not with
# each item, because it may hold something large such as a tokenizer.
_worker_function: Callable[[Any], Any]


def map_in_processes(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Yield `work(item)` for each item, computed in up to `workers` processes.

    If there is only one item or one worker, no process is started.
    """
    items = iter(items)
    first_items = list(islice(items, workers))
    all_items = chain(first_items, items)
    num_processes = len(first_items)
    if num_processes <= 1:
        yield from map(work, all_items)
        return
    # These are slow to import, and scoring never needs them.
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # A fork starts at once, and does not run the caller's script again as a spawn does.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(
        num_processes, context, initializer=_start_worker, initargs=(work, current_names())
    )
    try:
        yield from _map_in_order(pool, _apply_worker_function, all_items, ahead=2 * workers)
    except BrokenProcessPool:
        raise NceLmError(
            "a worker process was killed, probably for lack of memory. "
            f"Try fewer {option('--threads')}."
        ) from None


def map_in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int = 0
) -> Iterator[Result]:
    """Yield `work(item)` for each item, computed in threads. It suits work that releases the GIL.

    `ahead` items are read beyond the one that is waited for: by default, one for each thread.
    """
    yield from _map_in_order(_thread_pool(threads), work, items, ahead or threads)


def read_ahead(items: Iterator[Item], ahead: int) -> Iterator[Item]:
    """Yield the items of an endless iterator, while another thread reads that many more of them."""
    # This calls `next(items)` over and over in one thread, since an iterator cannot be shared.
    return map_in_threads(next, repeat(items), threads=1, ahead=ahead)


def map_with_thread_each(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `work(item)` for each item, all computed at once, with one thread for each.

    The calling thread takes the first item. The other threads end with the call, because a pool
    that was kept would have no threads in a forked child.
    """
    if len(items) == 1:
        return [work(items[0])]
    with _thread_pool(len(items) - 1) as pool:
        other_results = pool.map(work, items[1:])
        return [work(items[0]), *other_results]


def batched_by_size(
    items: Iterable[Item], get_size: Callable[[Item], int], min_size: int
) -> Iterator[list[Item]]:
    """Yield lists of consecutive items. All but the last add up to at least `min_size`.

    Handing something to a worker has a fixed cost, which small items would not repay.
    """
    batch: list[Item] = []
    batch_size = 0
    for item in items:
        batch.append(item)
        batch_size += get_size(item)
        if batch_size >= min_size:
            yield batch
            batch = []
            batch_size = 0
    if batch:
        yield batch


def _map_in_order(
    pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Yield the results in order, keeping `ahead` more items in the pool, and then shut it down.

    If reading an item raises an exception, the earlier items' results are yielded before it.
    """
    pending: deque[Future[Result]] = deque()
    submissions = (pool.submit(work, item) for item in items)
    # If the items never end, this generator may stay open until Python exits. The pool's threads
    # have then been joined, and shutting it down would fail, since modules have lost their globals.
    # This module loses `sys` too, so the function is kept in a local variable.
    is_exiting = sys.is_finalizing
    try:
        while True:
            try:
                pending.extend(islice(submissions, ahead + 1 - len(pending)))
            except Exception:
                for future in pending:
                    yield future.result()
                raise
            if not pending:
                return
            yield pending.popleft().result()
    finally:
        if not is_exiting():
            pool.shutdown(cancel_futures=True)


def _thread_pool(threads: int) -> ThreadPoolExecutor:
    """Return a pool whose threads spell options in their messages as this thread does."""
    return ThreadPoolExecutor(threads, initializer=use_names, initargs=(current_names(),))


def _start_worker(work: Callable[[Any], Any], names: Mapping[str, str] | None) -> None:
    """Set up a new worker process, which may have been forked in the middle of anything."""
    global _worker_function
    _worker_function = work
    use_names(names)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):  # The parent handles these.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The progress display's thread may have held a stream's lock at the fork, and flushing that
    # stream at exit would then wait for ever. So the worker gets a new stream on standard error.
    sys.stdout = sys.stderr = os.fdopen(2, "w", closefd=False)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # That library's thread pool hangs after a fork.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Wait for the parent process to die and then end this one, so a kill leaves no orphans."""
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _apply_worker_function(item: Any) -> Any:
    return _worker_function(item)

"""Sharing work among threads.

Kernels release the GIL and run on an ordinary pool. Unlike numba's own threading layers, that is safe
both after a fork and when several Python threads call at once.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from hwsim.errors import HwsimError

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")

MAX_THREADS = 1024
_ELEMENTS_PER_TASK = 1 << 17
_threads: int | None = None


class _Share(threading.local):
    threads: Callable[[], int] | None = None
    """Inside a task of `run_all`: how many threads fall to it now."""


_share = _Share()


def set_threads(count: int) -> None:
    """How many threads the kernels use; at first, one for each core. Results never depend on it."""
    global _threads
    if not hasattr(count, "__index__") or not 1 <= count <= MAX_THREADS:
        raise HwsimError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count!r}")
    _threads = int(count)


def get_threads() -> int:
    return _all_threads() if _share.threads is None else _share.threads()


def _all_threads() -> int:
    if _threads is not None:
        return _threads
    from numba import config  # Not at the top: listing formats or reading a spec does not need numba.

    return int(config.NUMBA_NUM_THREADS)


@cache
def _pool(process: int, helpers: int) -> ThreadPoolExecutor:
    """Keyed by process: a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(helpers, "hwsim")


def run_all(work: Callable[[Task], Outcome], tasks: Sequence[Task], most_at_once: int = MAX_THREADS) -> list[Outcome]:
    """The outcomes, in order. Each thread takes the next task as it falls free, and spare threads serve the tasks."""
    if len(tasks) < 2:
        return [work(task) for task in tasks]
    threads, waiting, outcomes = get_threads(), enumerate(tasks), {}
    at_once, done, is_abandoned = min(threads, len(tasks), most_at_once), list[None](), False

    def share() -> int:
        if is_abandoned:  # After an error or Ctrl-C in the caller, a long task ends at its next kernel.
            raise CancelledError
        return threads // (at_once - len(done))  # A thread that runs out of tasks joins those that are left.

    def drain() -> None:
        outer, _share.threads = _share.threads, share
        try:
            for index, task in waiting:
                if outer is not None:
                    outer()  # It raises if the task that made this call was abandoned.
                outcomes[index] = work(task)
        finally:
            _share.threads = outer
            done.append(None)
            for _ in waiting:  # After an error, leave the others nothing more to start.
                pass

    pool = _pool(os.getpid(), _all_threads())  # One stands in for the caller, while that only waits.
    helpers = [pool.submit(drain) for _ in range(at_once - 1)]
    try:
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        is_abandoned = True
    return [outcomes[index] for index in range(len(tasks))]


def spans(count: int, parts: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Cut range(count) into at most `parts` (first, end) pieces that begin at multiples of `multiple`."""
    size = max(-(-count // (max(parts, 1) * multiple)), 1) * multiple
    return [(first, min(first + size, count)) for first in range(0, count, size)]


def over_rows(work: Callable[[int, int], Outcome], rows: int, cols: int) -> list[Outcome]:
    """Call work(first, end) on pieces of range(rows) that are worth a thread's while."""
    if (parts := rows * cols // _ELEMENTS_PER_TASK) < 2 or (threads := get_threads()) == 1:
        return [work(0, rows)] if rows else []
    return run_all(lambda span: work(*span), spans(rows, min(parts, 4 * threads)))

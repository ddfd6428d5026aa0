"""Checking freshly compiled kernels for the host's vector instructions against the portable ones."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from hwsim.arith.jit import KernelCache
from hwsim.arith.tile import PORTABLE
from hwsim.errors import SlowPathWarning, warn

Outcome = TypeVar("Outcome")

# A first call may be tiny, or all zeros. So checks go on until they have seen enough numbers that are not zero.
_ENOUGH_NUMBERS, _MOST_CALLS = 10_000, 100


class SelfCheck:
    """Guards the kernels of one job: after any is compiled, the next calls run on the portable ones too."""

    def __init__(self, job: str, *kernels: Any) -> None:
        self.job, self.has_failed = job, False
        self._caches: list[KernelCache] = [kernel._cache for kernel in kernels]
        self._unchecked = [cache.unchecked for cache in self._caches]
        self._compiled = self._numbers_owed = 0
        self._waiting: list[Callable[[], None]] = []
        """The saving of code that has agreed, but only on zeros so far."""

    def __call__(self, isa: str, work: Callable[[str], Outcome]) -> Outcome:
        """work(isa), unless that differs from work("portable") or once did. It may run twice, so it changes nothing."""
        if isa == PORTABLE or self.has_failed:
            return work(PORTABLE)
        before = [*map(len, self._unchecked)]
        own = work(isa)
        after = [*map(len, self._unchecked)]
        if (compiled := sum(after)) > self._compiled:
            self._numbers_owed, self._compiled = _ENOUGH_NUMBERS, compiled
        if self._numbers_owed <= 0 and before == after:
            return own
        portable = work(PORTABLE)
        if not _are_same(own, portable):
            self._give_way(isa)
            return portable
        numbers = _nonzero(own)
        self._numbers_owed -= max(numbers, _ENOUGH_NUMBERS // _MOST_CALLS)
        for cache, first, end in zip(self._caches, before, after, strict=True):
            self._waiting += [partial(cache.keep, *compiled) for compiled in cache.unchecked[first:end]]
        if (numbers or self._numbers_owed <= 0) and not self.has_failed:
            waiting, self._waiting = self._waiting, []
            for keep in waiting:
                keep()
        return own

    def _give_way(self, isa: str) -> None:
        self.has_failed = True
        for cache in self._caches:
            cache.flush()  # The next process then compiles, checks and warns again.
        warn(
            f"the {isa} kernel for {self.job} differs from the portable one on this CPU, "
            "so the portable one, which is slower, takes its place; please report this",
            SlowPathWarning,
        )


def _are_same(x: Any, y: Any) -> bool:
    if isinstance(x, tuple) and isinstance(y, tuple):
        return all(map(_are_same, x, y))
    if not isinstance(x, np.ndarray) or not isinstance(y, np.ndarray):
        return type(x) is type(y) and bool(x == y)
    if x.dtype.kind != "f":
        return np.array_equal(x, y)
    # Which NaN an operation passes on is the compiler's choice, and no result depends on it.
    return bool(((x == y) & (np.signbit(x) == np.signbit(y)) | np.isnan(x) & np.isnan(y)).all())


def _nonzero(x: Any) -> int:
    if isinstance(x, tuple):
        return sum(map(_nonzero, x))
    return int(np.count_nonzero(x)) if isinstance(x, np.ndarray) else 0

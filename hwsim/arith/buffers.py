"""Arrays in the form that kernels take."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from hwsim.arith.arrays import Array
from hwsim.arith.threads import over_rows

_CACHE_LINE, _LEAST_ALIGNED = 64, 1 << 13
_FEW_CHANNELS = 4
_LEAST_REUSED, _MOST_SPARE = 1 << 16, 1 << 28


class _SpareBlocks:
    """Memory that no array uses any more. Threads share it, so each step on the dict stands alone."""

    def __init__(self) -> None:
        self._blocks: dict[int, memoryview] = {}
        """By their ids, the latest last."""

    def take(self, least: int) -> memoryview:
        size = 1 << (least - 1).bit_length()  # Pages that nothing touches cost nothing.
        for key, block in reversed(self._blocks.copy().items()):
            if size <= len(block) <= 2 * size and self._blocks.pop(key, None) is not None:
                return block
        return _fresh(size).data

    def put_back(self, block: memoryview) -> None:
        self._blocks[id(block)] = block
        blocks = self._blocks.copy()
        excess = sum(map(len, blocks.values())) - _MOST_SPARE
        for key, oldest in blocks.items():
            if excess <= 0:
                break
            self._blocks.pop(key, None)
            excess -= len(oldest)

    def clear(self) -> None:
        self._blocks.clear()


SPARE = _SpareBlocks()


def flat(x: Array, dtype: DTypeLike | None = None) -> Array:
    """A read-only, contiguous vector. numba would compile a kernel again for a writable one."""
    x = np.asarray(x)
    if not ((flags := x.flags).c_contiguous and flags.aligned and (dtype is None or x.dtype == dtype)):
        x = converted(x, x.dtype if dtype is None else dtype)
    vector = x.ravel()
    vector.setflags(write=False)
    return vector


def spelled_out(x: Array, shape: tuple[int, ...], dtype: type) -> Array:
    """x broadcast to the shape, as `flat` gives it."""
    if x.shape == shape:
        return flat(x, dtype)
    whole: Array = np.empty(shape, dtype)
    whole[...] = x
    return flat(whole)


def converted(x: Array, dtype: DTypeLike) -> Array:
    """A copy in another type and in C order. A large one is shared among the threads."""
    if x.size < _LEAST_REUSED or np.dtype(dtype).hasobject:
        return x.astype(dtype, order="C")
    source = x.reshape(-1) if x.flags.c_contiguous else x
    out = aligned(x.size, dtype).reshape(source.shape)
    _copy(out, source)
    return out.reshape(x.shape)


def _copy(out: Array, x: Array) -> None:
    over_rows(lambda i, j: np.copyto(out[i:j], x[i:j], "unsafe"), len(x), x.size // max(len(x), 1))


def aligned(count: int, dtype: DTypeLike) -> Array:
    """An uninitialized vector that begins a cache line, so that no vector load straddles two. A short one may not.

    A large one reuses the memory of an earlier one: touching a fresh page takes as long as 100,000 multiplications.
    """
    size = count * np.dtype(dtype).itemsize
    if size < _LEAST_ALIGNED:
        return np.empty(count, dtype)
    if not _LEAST_REUSED <= size <= _MOST_SPARE // 4:
        return _fresh(size).view(dtype)
    block = SPARE.take(size)
    vector = np.frombuffer(block, dtype, count)
    # numpy makes every view of the vector refer to it, since its own base is no array.
    weakref.finalize(vector, SPARE.put_back, block).atexit = False
    return vector


def _fresh(size: int) -> Array:
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % _CACHE_LINE
    return raw[skip : skip + size]


def largest_magnitude(x: Array) -> int:
    return max(-int(x.min()), int(x.max())) if x.size else 0


def memory_order(x: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The transposition that puts x's axes in the order in which they lie in memory, and its inverse."""
    return _order_of(x.strides)


@lru_cache(maxsize=256)
def _order_of(strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return tuple(order), tuple(map(order.index, range(len(order))))


def padded(x: Array, pairs: Sequence[tuple[int, int]], fill: Array, dtype: np.dtype | None = None) -> Array:
    """x with (before, after) numbers added on each axis. `fill` is one number, or broadcasts along the padded axes."""
    dtype = x.dtype if dtype is None else dtype
    if not any(map(any, pairs)) and dtype == x.dtype:
        return x
    shape = [before + n + after for n, (before, after) in zip(x.shape, pairs, strict=True)]
    out = aligned(math.prod(shape), dtype).reshape(shape)
    fill = fill.astype(dtype)
    inside = [slice(before, before + n) for n, (before, _) in zip(x.shape, pairs, strict=True)]
    for axis, (before, after) in enumerate(pairs):
        if before or after:
            across = (slice(None),) * axis
            out[(*across, slice(before))] = out[(*across, slice(inside[axis].stop, None))] = fill
    middle = out[tuple(inside)]
    # numpy's inner loop runs along the last axis, which is slow for a few numbers that lie far apart, such as RGB.
    is_scattered = x.ndim > 1 and x.shape[-1] <= _FEW_CHANNELS and x.strides[-1] > x.itemsize
    for part in [(..., channel) for channel in range(x.shape[-1])] if is_scattered else [(...,)]:
        _copy(middle[part], x[part])
    return out


def padded_channels_last(x: Array, padding: tuple[tuple[int, int], ...], fill: Array, dtype: DTypeLike) -> Array:
    """NCHW as a padded NHWC array. `fill` is one number, or one for each sample."""
    return padded(x.transpose(0, 2, 3, 1), [(0, 0), *padding, (0, 0)], fill.reshape(-1, 1, 1, 1), np.dtype(dtype))

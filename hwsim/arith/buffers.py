"""Arrays in the form that kernels take."""

import math
import weakref
from collections import defaultdict

import numpy as np
from numpy.typing import DTypeLike

from hwsim.arith.arrays import Array
from hwsim.arith.threads import over_rows

_CACHE_LINE, _LEAST_SHARED = 64, 1 << 20
_LEAST_REUSED, _MOST_SPARE = 1 << 16, 1 << 26


class _SpareBlocks:
    """Memory that no array uses any more, by its size."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[memoryview]] = defaultdict(list)
        self._bytes = 0

    def take(self, least: int) -> memoryview:
        step = 1 << least.bit_length() - 3
        size = -(-least // step) * step
        try:
            block = self._blocks[size].pop()
        except IndexError:
            return _fresh(size).data
        self._bytes -= size
        return block

    def put_back(self, block: memoryview) -> None:
        if self._bytes + len(block) > _MOST_SPARE:  # Sizes that are still wanted come back at once.
            self._blocks, self._bytes = defaultdict(list), 0
        self._blocks[len(block)].append(block)
        self._bytes += len(block)


_SPARE = _SpareBlocks()


def flat(x: Array, dtype: DTypeLike | None = None) -> Array:
    """A read-only, contiguous vector. numba would compile a kernel again for a writable one."""
    x = np.asarray(x)
    whole = converted(x, dtype) if dtype is not None and x.dtype != dtype else np.ascontiguousarray(x)
    vector = whole.reshape(-1) if whole.flags.aligned else whole.flatten()
    vector.flags.writeable = False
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
    if x.size < _LEAST_SHARED or not x.flags.c_contiguous:
        return x.astype(dtype, order="C")
    source, out = x.reshape(-1), aligned(x.size, dtype)
    over_rows(lambda first, end: np.copyto(out[first:end], source[first:end], "unsafe"), x.size, 1)
    return out.reshape(x.shape)


def aligned(count: int, dtype: DTypeLike) -> Array:
    """An uninitialized vector that begins a cache line, so that no vector load straddles two.

    A large one reuses the memory of an earlier one: touching a fresh page takes as long as 100,000 multiplications.
    """
    size = count * np.dtype(dtype).itemsize
    if not _LEAST_REUSED <= size <= _MOST_SPARE // 2:
        return _fresh(size).view(dtype)
    block = _SPARE.take(size)
    vector = np.frombuffer(block, dtype, count)
    # numpy makes every view of the vector refer to it, since its own base is no array.
    weakref.finalize(vector, _SPARE.put_back, block).atexit = False
    return vector


def _fresh(size: int) -> Array:
    raw = np.empty(size + _CACHE_LINE, np.uint8)
    skip = -raw.ctypes.data % _CACHE_LINE
    return raw[skip : skip + size]


def largest_magnitude(x: Array) -> int:
    return max(-int(x.min()), int(x.max())) if x.size else 0


def memory_order(x: Array) -> tuple[list[int], list[int]]:
    """The transposition that puts x's axes in the order in which they lie in memory, and its inverse."""
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    return order, [order.index(axis) for axis in range(x.ndim)]


def padded_channels_last(x: Array, padding: tuple[tuple[int, int], ...], fill: Array, dtype: DTypeLike) -> Array:
    """NCHW as a contiguous, padded NHWC array. `fill` is one number, or one for each sample."""
    images = x.transpose(0, 2, 3, 1)
    (top, bottom), (left, right) = padding
    if not (top or bottom or left or right):
        return np.ascontiguousarray(images, dtype)
    count, height, width, channels = images.shape
    shape = count, top + height + bottom, left + width + right, channels
    out = aligned(math.prod(shape), dtype).reshape(shape)
    fills = np.broadcast_to(np.reshape(fill, (-1, 1, 1, 1)).astype(dtype), (count, 1, 1, 1))

    def place(first: int, end: int) -> None:
        part, value = out[first:end], fills[first:end]
        part[:, :top] = part[:, top + height :] = value
        part[:, :, :left] = part[:, :, left + width :] = value
        part[:, top : top + height, left : left + width] = images[first:end]

    over_rows(place, count, height * width * channels // 4)
    return out

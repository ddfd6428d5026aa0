"""Pooling and means over the last axes, of codes or of floats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.threads import over_rows
from hwsim.datapaths.gather import Window
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import ScaledTerm
from hwsim.formats import QTensor
from hwsim.graph import tflite
from hwsim.graph.elementwise import combine, unit_of
from hwsim.graph.step import Step
from hwsim.spec.sections import Average

Tensor = QTensor | Array


def _with_partial_windows(window: Window, size: Sequence[int]) -> Window:
    """torch's ceil_mode: a last window may overhang, as long as it begins before the far padding."""
    padding = []
    for axis, (before, after) in enumerate(window.padding):
        stride, room = window.stride[axis], size[axis] + before + after - window.span(axis)
        last = -(-room // stride) * stride
        padding.append((before, after + last - room if last < size[axis] + before else after))
    return replace(window, padding=(padding[0], padding[1]))


def _taps(window: Window, axis: int, length: int, outputs: int) -> Iterator[tuple[slice, slice]]:
    """For each position in the window along one axis, the outputs for which it lies in the image, and their pixels."""
    stride = window.stride[axis]
    for tap in range(0, window.span(axis), window.dilation[axis]):
        shift = tap - window.padding[axis][0]
        first, end = max(-(shift // stride), 0), min(-((shift - length) // stride), outputs)
        if first < end:
            yield slice(first, end), slice(first * stride + shift, (end - 1) * stride + shift + 1, stride)


def _reduce_windows(x: Array, window: Window, operation: np.ufunc, fill: float) -> Array:
    """`fill` is what the operation leaves a number unchanged with."""
    (height, width), (rows, cols) = x.shape[-2:], window.output_size(*x.shape[-2:])
    images = (x if x.ndim == 4 else x[None]).transpose(0, 2, 3, 1)
    down, across, whole = [*_taps(window, 0, height, rows)], [*_taps(window, 1, width, cols)], [(slice(None),) * 2]
    # The order does not matter for integers, so one axis can follow the other.
    passes = [(down, across, cols)] if x.dtype.kind == "f" else [(down, whole, width), (whole, across, cols)]
    out = np.empty((len(images), rows, cols, images.shape[3]), x.dtype)

    def reduce(first: int, end: int) -> None:
        for sample in range(first, end):  # One image at a time stays in the cache.
            image = images[sample]
            for row_taps, col_taps, length in passes:
                source, image = image, np.full_like(image, fill, shape=(rows, length, images.shape[3]))
                for (own_rows, in_rows), (own_cols, in_cols) in product(row_taps, col_taps):
                    operation(image[own_rows, own_cols], source[in_rows, in_cols], out=image[own_rows, own_cols])
            out[sample] = image

    over_rows(reduce, len(images), height * width * images.shape[3])
    return out.transpose(0, 3, 1, 2).reshape(*x.shape[:-2], rows, cols)


def max_pool(step: Step, x: Tensor, window: Window, ceil_mode: bool) -> Tensor:
    window = _with_partial_windows(window, x.shape[-2:]) if ceil_mode else window
    if isinstance(x, QTensor):
        return x.rearranged(lambda codes: _reduce_windows(codes, window, np.maximum, np.iinfo(codes.dtype).min))
    return _reduce_windows(x, window, np.maximum, -np.inf)


def _addends(x: Tensor) -> Array:
    return np.asarray(x.stored - x.zero_point) if isinstance(x, QTensor) else x.astype(np.float64)


def _divided(
    step: Step, method: Average, x: Tensor, sums: Array, counts: Array | int, grid: QuantParams | None
) -> Tensor:
    if isinstance(x, QTensor):
        assert grid is not None
        if method in tflite.AVERAGES:
            return tflite.average(step, method, x, sums, counts, grid)
        if method is not Average.MULTIPLIER:
            stored, step.clipped = step.backend.average(method, np.asarray(sums), np.asarray(counts), unit_of(x), grid)
            return grid.tensor(stored)
        return combine(step, [np.asarray(sums)], [ScaledTerm(0, unit_of(x) / grid.unit / counts)], 0.0, grid)
    return np.asarray(sums / counts, np.float32)


def average_pool(
    step: Step,
    x: Tensor,
    window: Window,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
    grid: QuantParams | None,
) -> Tensor:
    reach = _with_partial_windows(window, x.shape[-2:]) if ceil_mode else window
    counted = np.pad(np.ones(x.shape[-2:], np.int64), window.padding, constant_values=int(counts_padding))
    overhang = tuple((0, far[1] - near[1]) for far, near in zip(reach.padding, window.padding, strict=True))
    counts = _reduce_windows(counted[None], replace(window, padding=(overhang[0], overhang[1])), np.add, 0)[0]
    same = counts.flat[0] if (counts == counts.flat[0]).all() else counts
    sums = _reduce_windows(_addends(x), reach, np.add, 0)
    return _divided(step, step.spec.elementwise.window_average, x, sums, divisor or same, grid)


def _summed(step: Step, addends: Array, axes: Sequence[int]) -> Array:
    """Sum over `axes`, which stay with length 1."""
    if addends.dtype.kind != "f":
        return np.asarray(addends.sum(tuple(axes), keepdims=True))
    order, rows = _as_rows(addends.shape, tuple(axes))
    return step.backend.total(addends.transpose(order).reshape(rows))


@lru_cache(maxsize=64)
def _as_rows(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """An order with these axes last, and the shape in which they have length 1 and a new last axis holds them."""
    summed = [axis % len(shape) for axis in axes]
    kept = [1 if axis in summed else n for axis, n in enumerate(shape)]
    order = [axis for axis in range(len(shape)) if axis not in summed] + summed
    return order, [*kept, math.prod(shape[axis] for axis in summed)]


def adaptive_average_pool(step: Step, x: Tensor, size: Sequence[int], grid: QuantParams | None) -> Tensor:
    addends = _addends(x)
    rows, cols = (
        [slice(i * n // m, -(-(i + 1) * n // m)) for i in range(m)] for n, m in zip(x.shape[-2:], size, strict=True)
    )
    sums = np.block([[_summed(step, addends[..., row, col], (-2, -1)) for col in cols] for row in rows])
    counts = np.array([[(row.stop - row.start) * (col.stop - col.start) for col in cols] for row in rows])
    return _divided(step, step.spec.elementwise.average, x, sums, counts, grid)


def reduce_sum(
    step: Step, x: Tensor, axes: Sequence[int], keepdims: bool, mean: bool, grid: QuantParams | None
) -> Tensor:
    is_counting = not isinstance(x, QTensor) and x.dtype.kind != "f" and not mean
    addends = _addends(x) if isinstance(x, QTensor) else np.asarray(x, None if is_counting else np.float32)
    sums = _summed(step, addends, axes)
    sums = sums if keepdims else sums.squeeze(tuple(axes))
    count = math.prod(map(x.shape.__getitem__, axes)) if mean else 1
    return sums if is_counting else _divided(step, step.spec.elementwise.average, x, sums, count, grid)

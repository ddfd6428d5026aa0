"""Pooling and means over the last axes, of codes or of floats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import padded_channels_last
from hwsim.arith.threads import over_rows
from hwsim.datapaths.gather import Window
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import ScaledTerm
from hwsim.formats import QTensor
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


def _taps(images: Array, window: Window, rows: int, cols: int) -> Iterator[Array]:
    """For each position in the window, the pixels of padded NHWC images that it meets."""
    for i, j in product(*map(range, window.size)):
        top, left = i * window.dilation[0], j * window.dilation[1]
        yield images[:, top :: window.stride[0], left :: window.stride[1]][:, :rows, :cols]


def _reduce_windows(x: Array, window: Window, operation: np.ufunc, fill: float) -> Array:
    rows, cols = window.output_size(*x.shape[-2:])
    images = padded_channels_last(x if x.ndim == 4 else x[None], window.padding, np.array(fill), x.dtype)
    out = np.full((len(images), rows, cols, images.shape[3]), fill, x.dtype)

    def reduce(first: int, end: int) -> None:
        for sample in range(first, end):  # One image at a time stays in the cache.
            for tap in _taps(images[sample : sample + 1], window, rows, cols):
                operation(out[sample], tap[0], out=out[sample])

    over_rows(reduce, len(images), int(np.prod(images.shape[1:])))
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
    summed = [axis % addends.ndim for axis in axes]
    shape = [1 if axis in summed else n for axis, n in enumerate(addends.shape)]
    moved = addends.transpose([axis for axis in range(addends.ndim) if axis not in summed] + summed)
    return step.backend.total(moved.reshape(*shape, math.prod(addends.shape[axis] for axis in summed)))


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
    count = math.prod(x.shape[axis] for axis in axes) if mean else 1
    return sums if is_counting else _divided(step, step.spec.elementwise.average, x, sums, count, grid)

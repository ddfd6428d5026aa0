"""Quantizing a tensor by its own range, over some axes or, for None, all of them."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from hwsim.arith.arrays import Array, integer_dtype
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.threads import over_rows
from hwsim.engine.kernels import ranges
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.quantize import apply_scales, choose_ranges
from hwsim.formats.scaling import LEAST_SCALE, Calibration, ScaleRule


def quantized_in_numpy(x: Array, rule: ScaleRule, axes: Sequence[int] | None) -> QTensor:
    """The definition. Axes count from the end."""
    wide = x.astype(np.float64)
    block = None if axes is None else tuple(max(n, 1) if i - x.ndim in axes else 1 for i, n in enumerate(x.shape))
    scales, zeros = rule.for_range(*choose_ranges(wide, rule, block))
    return apply_scales(wide, rule.format, scales, zeros)


def quantized(x: Array, rule: ScaleRule, axes: Sequence[int] | None) -> QTensor:
    """The kernels take float32 to integers, by minimum and maximum."""
    if "_for_kernels" not in (derived := vars(rule)):
        derived["_for_kernels"] = _settings(rule)
    if derived["_for_kernels"] is None or x.dtype != np.float32 or not x.size:
        return quantized_in_numpy(x, rule, axes)
    settings, dtype = derived["_for_kernels"]
    order, back, shape, scale_shape, count, cols = _layout(x.shape, x.strides, None if axes is None else tuple(axes))
    source, stored = flat(x.transpose(order)), aligned(x.size, dtype)
    scales, zeros = np.empty(count), np.empty(count, np.int64)

    def work(first: int, end: int) -> bool:
        if cols == 1:
            return ranges.quantize_rows(first, end, source, settings, scales, zeros, stored)
        below, above = np.empty(cols, np.int32), np.empty(cols, np.int32)
        return ranges.quantize_columns(first, end, source, settings, scales, zeros, stored, below, above)

    if not all(over_rows(work, count // cols, x.size * cols // count)):
        return quantized_in_numpy(x, rule, axes)  # It raises, and names the number that is not finite.
    scale, zero = scales.reshape(scale_shape), zeros.reshape(scale_shape)
    if axes is not None:
        scale, zero = scale.transpose(back), zero.transpose(back)
    return QTensor.from_storage(stored.reshape(shape).transpose(back), rule.format, scale, zero)


def _settings(rule: ScaleRule) -> tuple[ranges.Rule, np.dtype] | None:
    if type(fmt := rule.format) is not IntegerFormat or rule.calibration != Calibration.MINMAX:
        return None
    middle = 0 if fmt.signed else 1 << (fmt.bits - 1)
    numbers = (float(n) for n in (fmt.low, fmt.high, fmt.step, middle, rule.headroom, LEAST_SCALE))
    flags = bool(rule.symmetric), bool(rule.power_of_two)
    return ranges.Rule._make((*numbers, *flags)), integer_dtype(fmt.low, fmt.high)


@lru_cache(maxsize=256)
def _layout(
    shape: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...] | None
) -> tuple[list[int], list[int], list[int], list[int], int, int]:
    """An order of axes with those that share a scale side by side, and its inverse.

    Then, in that order, the shapes of the tensor and of its scales, the number of scales, and how many of them lie
    after those axes.
    """
    ndim = len(shape)
    order = sorted(range(ndim), key=lambda axis: -abs(strides[axis]))
    shared = [axis for axis in order if axes is None or axis - ndim in axes]
    at = order.index(shared[0]) if shared else ndim
    after = [axis for axis in order[at:] if axis not in shared]
    order = order[:at] + shared + after
    scale_shape = [1 if axis in shared else shape[axis] for axis in order]
    return (
        order,
        [order.index(axis) for axis in range(ndim)],
        [shape[axis] for axis in order],
        [] if axes is None else scale_shape,
        math.prod(scale_shape),
        math.prod(shape[axis] for axis in after),
    )

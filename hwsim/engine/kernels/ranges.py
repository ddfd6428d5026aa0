"""From floats to codes and back, and the ranges that set their scales. Dynamic ones take the steps of `ScaleRule`."""

import math
from typing import Any, NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel

_SIGN, _INFINITY = np.int32(-(1 << 31)), 0x7F800000


class Rule(NamedTuple):
    """The format's ends in steps, and how a range is fitted to them."""

    low: float
    high: float
    step: float
    middle: float
    """The zero point of a symmetric range that has negative numbers."""
    headroom: float
    least_scale: float
    symmetric: bool
    power_of_two: bool


@inlined
def _widened(below: Any, above: Any, x: Any) -> tuple[Any, Any]:
    """The largest magnitude on each side of 0, as bit patterns: unlike floats, their maxima vectorize."""
    pattern = np.float32(x).view(np.int32)
    return max(below, np.int32(pattern ^ _SIGN)), max(above, pattern)


@inlined
def _usable(scale: float, rule: Rule) -> float:
    scale = 1.0 if scale < rule.least_scale else scale
    if not rule.power_of_two:
        return scale
    fraction, exponent = math.frexp(scale)
    return scale if fraction == 0.5 else math.ldexp(1.0, exponent)


@inlined
def _held(steps: float, rule: Rule) -> float:
    steps = steps if steps > rule.low else rule.low
    return steps if steps < rule.high else rule.high


@inlined
def _scaling(below: Any, above: Any, rule: Rule) -> tuple[float, float]:
    low = -np.float64(np.int32(below).view(np.float32)) * rule.headroom
    high = np.float64(np.int32(above).view(np.float32)) * rule.headroom
    if rule.symmetric:
        zero = rule.middle if low < 0 else 0.0
        return _usable(max(-low, high) / (max(rule.high - zero, 1.0) * rule.step), rule), zero
    span = (rule.high - rule.low) * rule.step
    scale = _usable(high / span - low / span, rule)
    return scale, _held(rule.low - np.rint(low / (scale * rule.step)), rule)


@inlined
def _code(x: Any, scale: float, zero: float, rule: Rule) -> float:
    return _held(np.rint(np.float64(x) / scale * (1.0 / rule.step)) + zero, rule)


@kernel
def quantize_rows(first: int, end: int, x: Array, rule: Rule, scales: Array, zeros: Array, out: Array) -> bool:
    """x is a flat matrix with a row for each scale. Stops, with False, at a number that is not finite."""
    depth = len(x) // len(scales)
    for row in range(first, end):
        numbers, codes = x[row * depth : (row + 1) * depth], out[row * depth :]
        below = above = np.int32(0)
        for k in range(len(numbers)):
            below, above = _widened(below, above, numbers[k])
        if max(below, above) >= _INFINITY:
            return False
        scale, zero = _scaling(below, above, rule)
        scales[row], zeros[row] = scale, zero
        for k in range(len(numbers)):
            codes[k] = _code(numbers[k], scale, zero, rule)
    return True


@kernel
def quantize_columns(
    first: int, end: int, x: Array, rule: Rule, scales: Array, zeros: Array, out: Array, below: Array, above: Array
) -> bool:
    """Quantize a stack of matrices with a scale for each column. `below` and `above` are room for a row each."""
    depth, cols = len(x) // len(scales), len(below)
    for matrix in range(first, end):
        below[:], above[:] = 0, 0
        for row in range(matrix * depth, (matrix + 1) * depth):
            numbers = x[row * cols :]
            for n in range(cols):
                below[n], above[n] = _widened(below[n], above[n], numbers[n])
        own_scales, own_zeros = scales[matrix * cols :], zeros[matrix * cols :]
        for n in range(cols):
            if max(below[n], above[n]) >= _INFINITY:
                return False
            own_scales[n], own_zeros[n] = _scaling(below[n], above[n], rule)
        for row in range(matrix * depth, (matrix + 1) * depth):
            numbers, codes = x[row * cols :], out[row * cols :]
            for n in range(cols):
                codes[n] = _code(numbers[n], own_scales[n], np.float64(own_zeros[n]), rule)
    return True


_RUN = 1 << 16


@kernel
def quantize(x: Array, factor: float, limits: Array, out: Array) -> tuple[int, bool]:
    """Round f32(x·f32(factor)) to even, clamp it, and add a zero point. Returns the clipped, and if any was NaN.

    `limits` has the clamp's ends, the ends past which a number counts as clipped, and the zero point. They are
    float32 where that holds every code, which doubles the lanes.
    """
    least, most, floor, ceiling, zero_point = limits[0], limits[1], limits[2], limits[3], limits[4]
    clipped, has_nan = 0, False
    for first in range(0, len(x), _RUN):
        numbers, codes, count = x[first : first + _RUN], out[first:], np.int32(0)
        for i in range(len(numbers)):
            steps = np.rint(numbers[i] * np.float32(factor))
            count, has_nan = np.int32(count + ((steps < floor) | (steps > ceiling))), has_nan | (steps != steps)
            held = steps if steps > least else least
            codes[i] = (held if held < most else most) + zero_point
        clipped += int(count)
    return clipped, has_nan


@kernel
def dequantize(codes: Array, zero_point: float, unit: float, out: Array) -> None:
    for i in range(len(codes)):
        out[i] = np.float32(codes[i] - zero_point) * np.float32(unit)


DROPPED_BITS = 16
BINS = 1 << (32 - DROPPED_BITS)


@kernel
def count_top_bits(bit_patterns: Array, bins: Array) -> None:
    """A logarithmic histogram of float32 values, which needs no range in advance."""
    for pattern in bit_patterns:
        bins[pattern >> DROPPED_BITS] += 1

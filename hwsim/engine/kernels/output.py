"""Output stages. They see a flat array as rows of `cols` numbers, the last of which may be short."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.clamping import ROUNDER, Clamp, clamped
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.registers import shift_right
from hwsim.arith.rounding import NEAREST_EVEN, NEAREST_UP, round_float
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import (
    differs,
    fill,
    half_lanes,
    load,
    maximum,
    minimum,
    store,
    total,
    width,
)
from hwsim.arith.vector_floats import constant, exact_multiply_add, multiply_add, plus, to_float

_round_float = inlined(round_float)
_FAR = float(1 << 40)


class Factors(NamedTuple):
    """y = ((x − x_zero)·of_x + (other − other_zero)·of_other + offset) / 2**shift, with arrays by column."""

    of_x: Array
    of_other: Array
    offset: Array
    shift: Array
    row_stride: int
    x_zero: int
    other_zero: int
    first_shift: int
    """Double rounding: up to this many bits are first dropped, with ties going up."""
    rounding: int


@kernel
def rescale(
    shape: Shape,
    first_row: int,
    end_row: int,
    cols: int,
    x: Array,
    other: Array,
    factors: Factors,
    noise: Array,
    clamp: Clamp,
    out: Array,
) -> int:
    """Multiply, shift, round and clamp; returns how many were clipped. `other` and `noise` may be empty."""
    clipped = fill(shape, 0)
    for row in range(first_row, end_row):
        length = min(cols, len(x) - row * cols)
        for col in range(0, length, width(shape)):
            at, factor_at, left = row * cols + col, row * factors.row_stride + col, length - col
            y = (load(shape, x, at, 0, 1, left) - factors.x_zero) * load(shape, factors.of_x, factor_at, 0, 1, left)
            if len(other):
                term = load(shape, other, at, 0, 1, left) - factors.other_zero
                y += term * load(shape, factors.of_other, factor_at, 0, 1, left)
            if len(factors.offset):
                y += load(shape, factors.offset, factor_at, 0, 1, left)
            shift = load(shape, factors.shift, factor_at, 0, 1, left)
            if factors.first_shift:
                first = minimum(shift, factors.first_shift)
                y, shift = shift_right(y, first, NEAREST_UP, y), shift - first
            draws = load(shape, noise, at, 0, 1, left) if len(noise) else y
            y = shift_right(y, shift, factors.rounding, draws) + clamp.zero_point
            raised = maximum(y, clamp.low)
            held = minimum(raised, clamp.high)
            clipped += differs(raised, y) & clamp.counts_low | differs(held, raised) & clamp.counts_high
            store(held, out, at, 0, 1, left)
    return int(total(clipped))


class FloatFactors(NamedTuple):
    """y = x·of_x + other·of_other + offset, with arrays by column. A lone product has no offset."""

    of_x: Array
    of_other: Array
    offset: Array
    row_stride: int
    are_uniform: bool
    """Whether all columns and rows have the same."""
    may_be_far: bool


@inlined
def _loaded(shape: Shape, factors: FloatFactors, at: int, count: int) -> tuple[Tile, Tile, Tile]:
    return (
        load(shape, factors.of_x, at, 0, 1, count),
        load(shape, factors.of_other, at, 0, 1, count) if len(factors.of_other) else fill(shape, 0),
        load(shape, factors.offset, at, 0, 1, count) if len(factors.offset) else fill(shape, 0),
    )


@inlined
def _raised(
    x: Array, other: Array, at: int, count: int, loaded: tuple[Tile, Tile, Tile], factors: FloatFactors
) -> Tile:
    """The scaled sum of the terms, with `ROUNDER` added."""
    of_x, of_other, offset = loaded
    y, rounder = to_float(load(of_x, x, at, 0, 1, count)), constant(of_x, ROUNDER)
    if not len(factors.offset):
        return multiply_add(y, of_x, rounder)
    y = exact_multiply_add(y, of_x, offset)
    if len(other):
        y = exact_multiply_add(to_float(load(of_x, other, at, 0, 1, count)), of_other, y)
    return plus(y, rounder)


@kernel
def rescale_to_even(
    shape: Shape,
    first_row: int,
    end_row: int,
    cols: int,
    x: Array,
    other: Array,
    factors: FloatFactors,
    clamp: Clamp,
    out: Array,
) -> int:
    """`rescale` with ties to even, in float64 lanes. The caller has proved that only the last step rounds."""
    clipped, wide, end = fill(half_lanes(shape), 0), width(shape), min(end_row * cols, len(x))
    first = first_row * cols
    if factors.are_uniform:  # The factors then stay in registers, and whole tiles need no test for the end.
        uniform = _loaded(shape, factors, 0, wide)
        for at in range(first, end - wide + 1, wide):
            codes, clipped = clamped(_raised(x, other, at, wide, uniform, factors), factors.may_be_far, clamp, clipped)
            store(codes, out, at, 0, 1, wide)
        first_row, first = end_row - 1, end - (end - first) % wide
    for row in range(first_row, end_row):
        row_end = min((row + 1) * cols, end)
        for at in range(max(row * cols, first), row_end, wide):
            own = _loaded(shape, factors, row * (factors.row_stride - cols) + at, row_end - at)
            codes, clipped = clamped(
                _raised(x, other, at, row_end - at, own, factors), factors.may_be_far, clamp, clipped
            )
            store(codes, out, at, 0, 1, row_end - at)
    return int(total(clipped))


@inlined
def _scale_row(x: Array, scales: Array, rounding: int, noise: Array, clamp: Clamp, out: Array) -> int:
    clipped = 0
    for i in range(len(x)):
        product = min(max(np.float64(np.float32(x[i]) * scales[i]), -_FAR), _FAR)
        draw = noise[i] if rounding != NEAREST_EVEN and len(noise) else 0
        y = _round_float(product, rounding, draw) + clamp.zero_point
        clipped += (y < clamp.low) & clamp.counts_low | (y > clamp.high) & clamp.counts_high
        out[i] = min(max(y, clamp.low), clamp.high)
    return clipped


@kernel
def scale_in_float32(
    first_row: int,
    end_row: int,
    cols: int,
    x: Array,
    scales: Array,
    row_stride: int,
    rounding: int,
    noise: Array,
    clamp: Clamp,
    out: Array,
) -> int:
    """Round f32(f32(x)·scale) and clamp; returns how many were clipped. x holds no NaN."""
    clipped = 0
    for row in range(first_row, end_row):
        part = slice(row * cols, (row + 1) * cols)
        row_scales = scales[row * row_stride :]
        if rounding == NEAREST_EVEN:  # With a constant mode the loop vectorizes.
            clipped += _scale_row(x[part], row_scales, NEAREST_EVEN, noise, clamp, out[part])
        else:
            clipped += _scale_row(x[part], row_scales, rounding, noise[part], clamp, out[part])
    return clipped


@inlined
def _sum_to_odd(a: float, b: float) -> float:
    """An inexact sum gets an odd last bit, so that rounding it again to float32 is as good as rounding once."""
    total = a + b
    of_b = total - a
    error = (a - (total - of_b)) + (b - of_b)
    pattern = np.float64(total).view(np.int64)
    is_inexact = np.int64(abs(error) > 0)  # Not after an infinity, which leaves NaN here.
    overshoots = is_inexact & np.int64((error < 0) != (total < 0))
    return np.int64((pattern - overshoots) | is_inexact).view(np.float64)


@kernel
def add_to_product(
    first_row: int, end_row: int, cols: int, x: Array, factor: float, addends: Array, row_stride: int, out: Array
) -> None:
    """f32(f32(x)·factor + addend). The factor is a float32 number, so float64 holds the product."""
    for row in range(first_row, end_row):
        part = slice(row * cols, (row + 1) * cols)
        source, row_addends, target = x[part], addends[row * row_stride :], out[part]
        for i in range(len(source)):
            target[i] = _sum_to_odd(np.float64(np.float32(source[i])) * factor, row_addends[i])


@kernel
def to_floats(first_row: int, end_row: int, rows: int, x: Array, a_scales: Array, b_scales: Array, out: Array) -> None:
    """f32(x·(a's scale·b's scale)), with the products taken in float64."""
    cols = len(x) // len(a_scales)
    for row in range(first_row, end_row):
        sums, floats, own = x[row * cols : (row + 1) * cols], out[row * cols :], b_scales[row // rows * cols :]
        scale = a_scales[row]
        for n in range(len(sums)):
            floats[n] = np.float64(sums[n]) * (scale * own[n])

"""Fused dot-product units in float lanes. An exponent e is held as 2**e, and cutting to it is a multiplication."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined
from hwsim.arith.rounding import TOWARD_ZERO
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, any_negative, down, fill, keep_separate, less, maximum, where, width
from hwsim.arith.vector_floats import absolute, constant, over, plus, times, truncated
from hwsim.datapaths.floating.error_free import Pair, is_finite, is_nonzero, whole, with_sign_of
from hwsim.datapaths.floating.registers import LEAVES, PRODUCT, LaneRegister, Scratch, count, recall, remember
from hwsim.datapaths.floating.trees import SumOrder, TileOperands, operands, short_sum

UNGROUPED, ALIGNED_GROUPS, EXACT_GROUPS = range(3)


class FusedUnit(NamedTuple):
    steps: float
    """2**alignment_bits."""
    rounding: int
    normalizes: int
    is_early: int
    least_normals: tuple[float, float]
    powers_at: int
    """How far on from each a the strip holds its power of two."""
    floor: float
    """The least power of two that terms are aligned to. The fields after this one are for STAGED."""
    grouping: int
    has_scales: int
    least_scales: tuple[float, float]
    largest_product: float
    sum_steps: float
    sum_rounding: int
    addend_reach: float
    """A late c is dropped if its power of two, times this, is below the products'."""


@inlined
def power_of(x: Tile, least: float) -> Tile:
    """2**e, for x's exponent e in a format with this least normal number; 0 for a zero."""
    return where(is_nonzero(x), maximum(x & constant(x, np.inf), constant(x, least)), 0)


@inlined
def block_scales(shape: Shape, x: TileOperands, b_scales: Array, n: int) -> Pair:
    """Both operands' scales for addend or part n."""
    return down(shape, x.strip, x.a_at + x.stride - 1 - n, x.stride), across(shape, b_scales, n * width(shape))


@inlined
def _largest_power(shape: Shape, x: TileOperands, first: int, end: int, unit: FusedUnit, top: Tile) -> Tile:
    if unit.normalizes:
        for k in range(first, end):
            a, b = operands(shape, x, k)
            top = maximum(top, times(a, b) & constant(shape, np.inf))
    else:
        for k in range(first, end):
            a_power = down(shape, x.strip, x.a_at + unit.powers_at + k, x.stride)
            top = maximum(top, times(a_power, power_of(operands(shape, x, k)[1], unit.least_normals[1])))
    return top


@inlined
def _to_steps(top: Tile, steps: float) -> Tile:
    """The factor that turns a number into a count of last places."""
    return over(constant(top, steps), where(is_nonzero(top), top, constant(top, 1.0)))


@inlined
def _cut_sum(shape: Shape, x: TileOperands, first: int, end: int, mode: int, factor: Tile, total: Tile) -> Tile:
    if mode == TOWARD_ZERO:
        for k in range(first, end):
            a, b = operands(shape, x, k)
            total = plus(total, truncated(times(times(a, b), factor)))
    else:
        for k in range(first, end):
            a, b = operands(shape, x, k)
            total = plus(total, whole(times(times(a, b), factor), mode, factor))
    return total


@inlined
def fused_sum(shape: Shape, x: TileOperands, first: int, end: int, unit: FusedUnit, c: Tile, c_least: float) -> Tile:
    """One pass finds the largest exponent, and one cuts each product to its place below that and adds."""
    top = _largest_power(shape, x, first, end, unit, maximum(power_of(c, c_least), constant(c, unit.floor)))
    factor = _to_steps(top, unit.steps)
    total = plus(whole(times(c, factor), unit.rounding, c), fill(shape, 0))
    total = over(_cut_sum(shape, x, first, end, unit.rounding, factor, total), factor)
    if any_negative(is_finite(total) ^ -1):  # Only an infinity or a NaN does that, and a plain sum tells which.
        return where(is_finite(total), total, plus(short_sum(shape, x, first, end, 0.0), c))
    return total


@inlined
def _scale(shape: Shape, x: TileOperands, unit: FusedUnit, b_scales: Array, n: int) -> Pair:
    """The product of a part's scales, and of their powers of two."""
    if not unit.has_scales:
        return constant(shape, 1.0), constant(shape, 1.0)
    a, b = block_scales(shape, x, b_scales, n)
    return times(a, b), times(power_of(a, unit.least_scales[0]), power_of(b, unit.least_scales[1]))


@inlined
def _exact_group(shape: Shape, x: TileOperands, first: int, end: int) -> Pair:
    """A group's sum, and its power of two: 1, unless all of its products are zero."""
    total = seen = fill(shape, 0)
    for k in range(first, end):
        a, b = operands(shape, x, k)
        total, seen = plus(total, times(a, b)), seen | times(a, b)
    return total, is_nonzero(seen) & constant(shape, 1.0)


@inlined
def _late_sum(total: Tile, top: Tile, c: Tile, unit: FusedUnit, least: float) -> Tile:
    """The narrow adder for the products' sum and c."""
    c_power, mode = power_of(c, least), unit.sum_rounding
    top = maximum(maximum(top, c_power), constant(c, least))
    c = where(less(times(c_power, constant(c, unit.addend_reach)), top), 0, c)
    factor, c_steps = over(constant(c, 2 * unit.sum_steps), top), constant(c, unit.steps / (2 * unit.sum_steps))
    kept = over(whole(times(times(c, factor), c_steps), mode, c), c_steps)
    total = over(plus(whole(times(total, factor), mode, c), kept), factor)
    factor = _to_steps(power_of(total, least), unit.sum_steps)
    return over(whole(times(total, factor), mode, c), factor)


@inlined
def _specials(
    shape: Shape, x: TileOperands, order: SumOrder, t: int, unit: FusedUnit, b_scales: Array, c: Tile, memory: Scratch
) -> Tile:
    """A plain sum in which products may overflow. Where it is an infinity or a NaN, so is the unit's."""
    for n in range(order.first_parts[t], order.first_parts[t + 1]):
        scale = _scale(shape, x, unit, b_scales, n)[0]
        for k in range(order.parts[n], order.parts[n + 1]):
            a, b = operands(shape, x, k)
            product = times(times(a, b), scale)
            is_over = is_finite(product) & less(constant(c, unit.largest_product), absolute(product))
            count(is_over, memory, PRODUCT)
            c = plus(c, where(is_over, with_sign_of(constant(c, np.inf), product), product))
    return c


@inlined
def staged_sum(
    shape: Shape,
    x: TileOperands,
    order: SumOrder,
    t: int,
    unit: FusedUnit,
    b_scales: Array,
    c: Tile,
    register: LaneRegister,
    memory: Scratch,
) -> Tile:
    """Tree t and c, in a unit that has groups, block scales, a narrow adder for c, or products that overflow."""
    keep_separate(shape)
    zero, first_part, end_part = fill(shape, 0), order.first_parts[t], order.first_parts[t + 1]
    early_c = c if unit.is_early else zero
    top = maximum(power_of(early_c, register.least), constant(c, unit.floor))
    for n in range(first_part, end_part):
        first, end = order.parts[n], order.parts[n + 1]
        if unit.grouping == EXACT_GROUPS:
            part, power = _exact_group(shape, x, first, end)
        else:
            part, power = zero, _largest_power(shape, x, first, end, unit, zero)
        scale, scale_power = _scale(shape, x, unit, b_scales, n)
        power = times(power, scale_power)
        if unit.grouping == ALIGNED_GROUPS:
            factor = _to_steps(power, unit.steps)
            part = over(_cut_sum(shape, x, first, end, unit.rounding, times(factor, scale), zero), factor)
        else:
            part = times(part, scale) if unit.grouping == EXACT_GROUPS else scale
        remember(part, memory, LEAVES + n - first_part)
        top = maximum(top, power)
    factor = _to_steps(top, unit.steps)
    total = whole(times(early_c, factor), unit.rounding, c)
    for n in range(first_part, end_part):
        part = times(recall(c, memory, LEAVES + n - first_part), factor)
        if unit.grouping == UNGROUPED:
            total = _cut_sum(shape, x, order.parts[n], order.parts[n + 1], unit.rounding, part, total)
        else:
            total = plus(total, whole(part, unit.sum_rounding, c))
    total = over(total, factor)
    is_unusual = is_finite(plus(total, c)) ^ -1
    if unit.largest_product < np.inf:  # No product reaches 16 times its power of two, but in an exact group.
        is_unusual |= less(constant(c, unit.largest_product / 16 * (unit.grouping != EXACT_GROUPS)), top)
    total = plus(total if unit.is_early else _late_sum(total, top, c, unit, register.least), zero)
    if any_negative(is_unusual):
        plain = _specials(shape, x, order, t, unit, b_scales, c, memory)
        return where(is_finite(plain), total, plain)
    return total

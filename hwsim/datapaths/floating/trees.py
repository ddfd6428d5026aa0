"""The sum of one adder tree's products in float lanes, by each kind of tree."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined
from hwsim.arith.rounding import TOWARD_ZERO
from hwsim.arith.tile import Shape, Tile
from hwsim.arith.vector import across, any_negative, down, fill, gather, keep_separate, maximum, where, width
from hwsim.arith.vector_floats import (
    constant,
    exact_multiply_add,
    minus,
    multiply_add,
    over,
    plus,
    times,
    to_integer,
    truncated,
)
from hwsim.datapaths.floating.error_free import Pair, is_finite, is_nonzero, normalized, pair_sum, two_product, whole
from hwsim.datapaths.floating.registers import (
    ABSENT,
    LEAVES,
    LOST,
    LaneRegister,
    Scratch,
    added,
    count,
    recall,
    remember,
    rounded,
)

SHORT, SPLIT, CHECKED, ROUNDED, FUSED = range(5)


class TileOperands(NamedTuple):
    """A tile's operands: a[i, k] is strip[a_at + i·stride + k], and b[k, j] is panels[b_at + k·width + j]."""

    strip: Array
    a_at: int
    stride: int
    panels: Array
    b_at: int


class TreeSettings(NamedTuple):
    method: int
    empty: float
    """What a sum starts from: −0 where a lone product keeps its sign, and otherwise +0."""
    offset: float
    """For SPLIT: three times a power of two that no sum reaches."""
    is_in_range: int
    """Whether every sum is known to be zero or a normal number of the register that takes it."""
    product: LaneRegister
    adder: LaneRegister


class FusedUnit(NamedTuple):
    steps: float
    """2**alignment_bits."""
    rounding: int
    normalizes: int
    is_early: int
    a_least: float
    b_least: float
    powers_at: int
    """How far on from each a the strip holds its power of two."""


@inlined
def operands(shape: Shape, x: TileOperands, k: int) -> Pair:
    return down(shape, x.strip, x.a_at + k, x.stride), across(shape, x.panels, x.b_at + k * width(shape))


@inlined
def short_sum(shape: Shape, x: TileOperands, first: int, end: int, start: float) -> Tile:
    """A tree's sum, where one float is known to hold every running sum."""
    total = constant(shape, start)
    for k in range(first, end):
        a, b = operands(shape, x, k)
        total = exact_multiply_add(a, b, total)
    return total


@inlined
def split_sum(shape: Shape, x: TileOperands, first: int, end: int, offset: float) -> Pair:
    """A tree's sum in two floats. The offset fixes the first one's last place, so each step's error is known."""
    keep_separate(shape)
    high, low = constant(shape, offset), fill(shape, 0)
    for k in range(first, end):
        a, b = operands(shape, x, k)
        after = multiply_add(a, b, high)
        high, low = after, plus(low, multiply_add(a, b, minus(high, after)))
    return normalized(minus(high, constant(shape, offset)), low)


@inlined
def _product(shape: Shape, x: TileOperands, k: int, tree: TreeSettings, table: Array, memory: Scratch) -> Pair:
    """One product. With a table, the operands are the two parts of an index."""
    a, b = operands(shape, x, k)
    high, low = (gather(to_integer(plus(a, b)), table), fill(shape, 0)) if len(table) else two_product(a, b)
    if tree.product.kind == ABSENT:
        return high, low
    return rounded(high, low, tree.product, memory, k), fill(shape, 0)


@inlined
def checked_sum(
    shape: Shape, x: TileOperands, first: int, end: int, tree: TreeSettings, table: Array, memory: Scratch
) -> Pair:
    """A tree's sum with a check at each step. A tree that rounds adds neighbours in pairs, level by level."""
    keep_separate(shape)
    high = low = fill(shape, 0)
    for k in range(first, end):
        product, product_low = _product(shape, x, k, tree, table, memory)
        if tree.method == ROUNDED:
            count(is_nonzero(product_low), memory, LOST)
            remember(product, memory, LEAVES + k - first)
        elif k == first:
            high, low = plus(product, constant(shape, tree.empty)), product_low
        else:
            high, low, lost = pair_sum(high, low, product, product_low)
            count(lost, memory, LOST)
    if tree.method != ROUNDED:
        return high, low
    reach = 1
    while reach < end - first:
        for cell in range(LEAVES, LEAVES + end - first - reach, 2 * reach):
            remember(
                added(recall(high, memory, cell), recall(high, memory, cell + reach), tree.adder, memory, cell),
                memory,
                cell,
            )
        reach *= 2
    return recall(high, memory, LEAVES), low


@inlined
def power_of(x: Tile, least: float) -> Tile:
    """2**e, for x's exponent e in a format with this least normal number; 0 for a zero."""
    return where(is_nonzero(x), maximum(x & constant(x, np.inf), constant(x, least)), 0)


@inlined
def fused_sum(shape: Shape, x: TileOperands, first: int, end: int, unit: FusedUnit, c: Tile, c_least: float) -> Tile:
    """One pass finds the largest exponent, and one cuts each product to its place below that and adds."""
    top = power_of(c, c_least)
    if unit.normalizes:
        for k in range(first, end):
            a, b = operands(shape, x, k)
            top = maximum(top, times(a, b) & constant(shape, np.inf))
    else:
        for k in range(first, end):
            a_power = down(shape, x.strip, x.a_at + unit.powers_at + k, x.stride)
            top = maximum(top, times(a_power, power_of(operands(shape, x, k)[1], unit.b_least)))
    factor = over(constant(shape, unit.steps), where(is_nonzero(top), top, constant(shape, 1.0)))
    total = plus(whole(times(c, factor), unit.rounding, c), fill(shape, 0))
    if unit.rounding == TOWARD_ZERO:
        for k in range(first, end):
            a, b = operands(shape, x, k)
            total = plus(total, truncated(times(times(a, b), factor)))
    else:
        for k in range(first, end):
            a, b = operands(shape, x, k)
            total = plus(total, whole(times(times(a, b), factor), unit.rounding, c))
    total = over(total, factor)
    if any_negative(is_finite(total) ^ -1):  # Only an infinity or a NaN does that, and a plain sum tells which.
        return where(is_finite(total), total, plus(short_sum(shape, x, first, end, 0.0), c))
    return total

"""Accumulators of at most 16 bits, in 16-bit lanes: twice as many to a vector, and the processor saturates them."""

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined
from hwsim.arith.registers import FixedRegister, limited
from hwsim.arith.tile import Tile
from hwsim.arith.vector import (
    across,
    count_changes,
    down,
    down_in_twos,
    fill,
    one_row,
    saturating_sum,
    total,
    width,
)
from hwsim.arith.vector_rows import differences, has_masks

# The events of so many steps can be counted in a lane, for every tile shape.
_STEPS = 64


def skewed(b: Array) -> Array:
    """The weights as (G, K + 1, N). Odd columns run a step ahead, so that one load of a serves two columns."""
    count, depth, cols = b.shape
    out = np.zeros((count, depth + 1, cols), b.dtype)
    out[:, 1:, ::2], out[:, :-1, 1::2] = b[:, :, ::2], b[:, :, 1::2]
    return out


@inlined
def _step(sums: Tile, product: Tile, register: FixedRegister) -> tuple[Tile, Tile]:
    """The new sums, and numbers that differ from them exactly where they overflowed."""
    wrapped, saturated = sums + product, saturating_sum(sums, product)
    if register.bits == 16:
        return (wrapped, saturated) if register.wraps else (saturated, wrapped)
    wide = wrapped if register.wraps else saturated  # A sum past 16 bits lands outside 15 either way.
    return limited(wide, register), wide


@inlined
def _steps(sums: Tile, a: Array, stride: int, b: Array, depth: int, register: FixedRegister) -> tuple[Tile, int]:
    sums, other = _step(sums, down(sums, a, 0, stride) * across(sums, b, 0), register)
    overflows = differences(sums, other)
    for first in range(0, depth, _STEPS):
        events = fill(one_row(sums), 0)
        for k in range(first, min(first + _STEPS, depth)):
            product = down_in_twos(sums, a, k, stride) * across(sums, b, (k + 1) * width(sums))
            sums, other = _step(sums, product, register)
            if has_masks(sums):  # The scalar units are idle, so they can count a mask's bits.
                overflows += differences(sums, other)
            else:
                events = count_changes(sums, other, events)
        overflows += total(events)
    return sums, overflows


@inlined
def add_products(sums: Tile, a: Array, stride: int, b: Array, depth: int, register: FixedRegister) -> tuple[Tile, int]:
    """The sums after a[i·stride + k]·b[k, j] for each k, and their overflows. Each product fits a lane.

    b is one panel of what `skewed` returns, and a can be read one past each row.
    """
    # Constant arguments give each case a loop of its own, without the others' branches.
    fewer = min(register.bits, 15)
    if register.bits == 16 and register.wraps:
        return _steps(sums, a, stride, b, depth, FixedRegister(0, 0, 16, 1))
    if register.bits == 16:
        return _steps(sums, a, stride, b, depth, FixedRegister(0, 0, 16, 0))
    if register.wraps:
        return _steps(sums, a, stride, b, depth, FixedRegister(0, 0, fewer, 1))
    return _steps(sums, a, stride, b, depth, FixedRegister(0, 0, fewer, 0))

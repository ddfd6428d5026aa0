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
    sign_extend,
    total,
    width,
)

# The events of so many steps can be counted in a lane, for every tile shape.
_STEPS = 64


def skewed(b: Array) -> Array:
    """The weights as (G, K + 1, N). Odd columns run a step ahead, so that one load of a serves two columns."""
    count, depth, cols = b.shape
    out = np.zeros((count, depth + 1, cols), b.dtype)
    out[:, 1:, ::2], out[:, :-1, 1::2] = b[:, :, ::2], b[:, :, 1::2]
    return out


@inlined
def _step(sums: Tile, product: Tile, events: Tile, register: FixedRegister) -> tuple[Tile, Tile]:
    # Past 16 bits these two differ, and otherwise both are the true sum.
    wrapped, saturated = sums + product, saturating_sum(sums, product)
    if register.wraps:
        sums = sign_extend(wrapped, register.bits)
        return sums, count_changes(sums, saturated, events)
    sums = saturated if register.bits == 16 else limited(saturated, register)
    return sums, count_changes(sums, wrapped, events)


@inlined
def _steps(sums: Tile, a: Array, stride: int, b: Array, depth: int, register: FixedRegister) -> tuple[Tile, int]:
    sums, events = _step(sums, down(sums, a, 0, stride) * across(sums, b, 0), fill(one_row(sums), 0), register)
    overflows = total(events)
    for first in range(0, depth, _STEPS):
        events = fill(one_row(sums), 0)
        for k in range(first, min(first + _STEPS, depth)):
            product = down_in_twos(sums, a, k, stride) * across(sums, b, (k + 1) * width(sums))
            sums, events = _step(sums, product, events, register)
        overflows += total(events)
    return sums, overflows


@inlined
def add_products(sums: Tile, a: Array, stride: int, b: Array, depth: int, register: FixedRegister) -> tuple[Tile, int]:
    """The sums after a[i·stride + k]·b[k, j] for each k, and their overflows. Each product fits a lane.

    b is one panel of what `skewed` returns, and a can be read one past each row.
    """
    if register.wraps:  # Constant arguments give each case a loop of its own, without the others' branches.
        return _steps(sums, a, stride, b, depth, FixedRegister(0, 0, register.bits, 1))
    if register.bits == 16:
        return _steps(sums, a, stride, b, depth, FixedRegister(0, 0, 16, 0))
    return _steps(sums, a, stride, b, depth, FixedRegister(0, 0, min(register.bits, 15), 0))

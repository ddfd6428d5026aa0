"""Accumulators of at most 16 bits, in 16-bit lanes: twice as many to a vector, and the processor saturates them."""

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined
from hwsim.arith.tile import Tile
from hwsim.arith.vector import across, count_changes, down, fill, one_row, saturating_sum, sign_extend, total, width
from hwsim.kernels.registers import Register, limited

# The events of so many steps can be counted in a lane, for every tile shape.
_STEPS = 64


@inlined
def _steps(sums: Tile, a: Array, stride: int, b: Array, depth: int, register: Register) -> tuple[Tile, int]:
    overflows = 0
    for first in range(0, depth, _STEPS):
        events = fill(one_row(sums), 0)
        for k in range(first, min(first + _STEPS, depth)):
            product = down(sums, a, k, stride) * across(sums, b, k * width(sums))
            # Past 16 bits these two differ, and otherwise both are the true sum.
            wrapped, saturated = sums + product, saturating_sum(sums, product)
            if register.wraps:
                sums = sign_extend(wrapped, register.bits)
                events = count_changes(sums, saturated, events)
            else:
                sums = saturated if register.bits == 16 else limited(saturated, register)
                events = count_changes(sums, wrapped, events)
        overflows += total(events)
    return sums, overflows


@inlined
def add_products(sums: Tile, a: Array, stride: int, b: Array, depth: int, register: Register) -> tuple[Tile, int]:
    """The sums after a[i·stride + k]·b[k·width + j] for each k, and their overflows. Each product fits a lane."""
    if register.wraps:  # Constant arguments give each case a loop of its own, without the others' branches.
        return _steps(sums, a, stride, b, depth, Register(0, 0, register.bits, 1))
    if register.bits == 16:
        return _steps(sums, a, stride, b, depth, Register(0, 0, 16, 0))
    return _steps(sums, a, stride, b, depth, Register(0, 0, min(register.bits, 15), 0))

"""A small product of integer matrices in one call, with the check of its operands."""

from hwsim.arith.arrays import Array
from hwsim.arith.jit import inlined, kernel


@inlined
def _is_within(x: Array, low: int, high: int) -> bool:
    outside = 0
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            outside |= (x[i, j] < low) | (x[i, j] > high)
    return not outside


@kernel
def accumulate(a: Array, b: Array, held: Array, unlimited: Array, limits: Array) -> tuple[int, int]:
    """Adds a @ b to both, one product at a time. Returns the overflows, and the or of the unlimited magnitudes.

    `limits` has the ranges of a, b and the register, and 1 if that wraps. For a number outside them it returns −1s.
    """
    low, high, wraps = limits[4], limits[5], limits[6]
    if not (
        _is_within(a, limits[0], limits[1]) and _is_within(b, limits[2], limits[3]) and _is_within(held, low, high)
    ):
        return -1, -1
    overflows = seen = 0
    for i in range(a.shape[0]):
        own, free = held[i], unlimited[i]
        for j in range(len(own)):
            seen |= own[j] ^ (own[j] >> 63)
        for k in range(a.shape[1]):
            factor, row = a[i, k], b[k]
            for j in range(len(own)):
                product = factor * row[j]
                whole, exact = free[j] + product, own[j] + product
                kept = ((exact - low) & (high - low)) + low if wraps else min(max(exact, low), high)
                free[j], own[j] = whole, kept
                seen |= whole ^ (whole >> 63)
                overflows += kept != exact
    return overflows, seen

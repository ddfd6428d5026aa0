"""The last step of a requantizer, in float64 lanes: round to even, add the zero point, clamp and count."""

from dataclasses import replace
from typing import Any, NamedTuple

from hwsim.arith.jit import inlined
from hwsim.arith.tile import ShapeType, Tile
from hwsim.arith.vector import Emitter, count_changes, maximum, minimum, narrowed, primitive
from hwsim.arith.vector_floats import constant

ROUNDER = 1.5 * 2.0**52
"""Adding this rounds a float64 below 2**51 to a whole number, which its low bits then hold."""


class Clamp(NamedTuple):
    """The zero point is added, and the sum kept within [low, high]. The flags say which end counts as clipping."""

    zero_point: int
    low: int
    high: int
    counts_low: int
    counts_high: int


@primitive(lambda shape: ShapeType(replace(shape, bits=2 * shape.bits, rows=1, vectors=2 * shape.vectors)))
def double_row(e: Emitter, like: Any) -> Any:
    """One row of as many columns, in lanes of twice the width."""
    return e.context.get_dummy_value()


@inlined
def clamped(raised: Tile, clamp: Clamp, clipped: Tile) -> tuple[Tile, Tile]:
    """From floats to which `ROUNDER` was added, their codes in 32-bit lanes, and the counts of those clipped so far."""
    rounder, low, high = constant(raised, ROUNDER), clamp.low - clamp.zero_point, clamp.high - clamp.zero_point
    # A first clamp, a step wider at each end that counts, leaves numbers that fit the narrower lanes.
    near = narrowed(minimum(maximum(raised, rounder + (low - clamp.counts_low)), rounder + (high + clamp.counts_high)))
    held = minimum(maximum(near, low), high)
    return held + clamp.zero_point, count_changes(held, near, clipped)

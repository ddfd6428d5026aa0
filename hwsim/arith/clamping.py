"""The last step of a requantizer, in float64 lanes: round to even, add the zero point, clamp and count."""

from dataclasses import replace
from typing import Any, NamedTuple

from hwsim.arith.jit import inlined
from hwsim.arith.tile import ShapeType, Tile
from hwsim.arith.vector import Emitter, fill, less, maximum, minimum, narrowed, primitive
from hwsim.arith.vector_floats import constant

NEAR = (1 << 31) - 1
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
def clamped(raised: Tile, may_be_far: bool, clamp: Clamp, clipped: Tile) -> tuple[Tile, Tile]:
    """The codes of floats to which `ROUNDER` was added, and the counts of those clipped so far.

    The rest works in 32-bit lanes, so floats that may be too far from zero for those are first brought near.
    """
    if may_be_far:
        rounder = constant(raised, ROUNDER)
        raised = minimum(maximum(raised, rounder - NEAR), rounder + NEAR)
    whole, low, high = narrowed(raised), clamp.low - clamp.zero_point, clamp.high - clamp.zero_point
    # With the least number that does not count moved to the bottom of the lane, one comparison tests both ends.
    least, most = low if clamp.counts_low else ~NEAR, high if clamp.counts_high else NEAR
    is_clipped = less(fill(whole, most - least + ~NEAR), whole + (~NEAR - least))
    return minimum(maximum(whole, low), high) + clamp.zero_point, clipped - is_clipped

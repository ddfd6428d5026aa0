"""What happens to a number on its way into a register: rounding, then saturation or wrapping."""

from typing import NamedTuple

from hwsim.arith.jit import inlined
from hwsim.arith.modes import NOISE_BITS
from hwsim.arith.rounding import CEIL, FLOOR, NEAREST_AWAY, NEAREST_EVEN, NEAREST_UP, ODD, TOWARD_ZERO
from hwsim.arith.tile import Tile
from hwsim.arith.vector import fill, maximum, minimum, negative, sign_extend


class FixedRegister(NamedTuple):
    shift: int
    """Bits dropped from each incoming number; if negative, zero bits appended."""
    rounding: int
    bits: int
    """0 if the register is known never to overflow."""
    wraps: int


@inlined
def shift_right(x: Tile, shift: Tile, mode: int, noise: Tile) -> Tile:
    """x / 2**shift, rounded. Each mode is a nudge before the shift, which alone would round down."""
    dropped = (fill(x, 1) << shift) - 1
    below_half = dropped >> 1
    if mode == NEAREST_EVEN:
        nudge = below_half + ((x >> shift) & dropped & 1)
    elif mode == NEAREST_UP:
        nudge = dropped - below_half
    elif mode == NEAREST_AWAY:
        nudge = below_half + ((negative(x) + 1) & dropped)
    elif mode == FLOOR:
        nudge = fill(x, 0)
    elif mode == CEIL:
        nudge = dropped
    elif mode == TOWARD_ZERO:
        nudge = dropped & negative(x)
    elif mode == ODD:
        nudge = dropped & (((x >> shift) & 1) - 1)
    else:
        nudge = (noise >> maximum(NOISE_BITS - shift, 0)) << maximum(shift - NOISE_BITS, 0)
    return (x + nudge) >> shift


@inlined
def aligned(x: Tile, register: FixedRegister) -> Tile:
    if register.shift > 0:
        return shift_right(x, fill(x, register.shift), register.rounding, x)
    return x << -register.shift if register.shift else x


@inlined
def limited(x: Tile, register: FixedRegister) -> Tile:
    if register.wraps:
        return sign_extend(x, register.bits)
    least = fill(x, -1) << (register.bits - 1)
    return minimum(maximum(x, least), least ^ -1)


@inlined
def magnitude(x: Tile) -> Tile:
    """A number whose bit length, plus a sign bit, is the width that x needs."""
    return x ^ negative(x)

"""Exact arithmetic with IEEE 754's special cases, and writing a real number to a register."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from hwsim.arith.modes import NOISE_BITS, Rounding
from hwsim.reference.rounding import CodedValue, exponent, fit, power_of_two, round_to_integer, rounds_up, situation
from hwsim.spec.stages import Register

Real = Fraction | float
"""An exact number. It is a float only for ±0, ±∞ and NaN."""
Neighbours = Callable[[Register, Fraction], tuple[CodedValue, CodedValue, Fraction]]
"""It finds the two values around a number, and their midpoint, for a register that is no ordinary float."""


class Written(NamedTuple):
    held: Real
    overflowed: bool = False
    underflowed: bool = False


def real(x: float) -> Real:
    return Fraction(x) if x and math.isfinite(x) else float(x)


def _sign(x: Real) -> float:
    """Return a float that behaves as x does in arithmetic with a zero, an infinity or a NaN."""
    return x if isinstance(x, float) else 1.0 if x > 0 else -1.0


def is_negative(x: Real) -> bool:
    return math.copysign(1, _sign(x)) < 0


def is_finite(x: Real) -> bool:
    return math.isfinite(_sign(x))


def multiply(x: Real, y: Real) -> Real:
    return x * y if isinstance(x, Fraction) and isinstance(y, Fraction) else _sign(x) * _sign(y)


def add(x: Real, y: Real, mode: Rounding = Rounding.NEAREST_EVEN) -> Real:
    """Add exactly. The mode only sets the sign of a zero."""
    if not (is_finite(x) and is_finite(y)):
        return _sign(x) + _sign(y)
    signs = is_negative(x), is_negative(y)
    return Fraction(x) + Fraction(y) or (-0.0 if (any if mode is Rounding.FLOOR else all)(signs) else 0.0)


def to_float(register: Register, x: Real, noise: int) -> Written:
    """Round as if the exponent had no upper limit; then see whether the result is too large or too small."""
    assert register.mantissa_bits is not None
    sign, mode = -1 if is_negative(x) else 1, register.rounding
    if isinstance(x, float):
        return Written(
            real(sign * register.overflowed) if math.isinf(x) else x if register.has_negative_zero else x + 0.0
        )
    least = Fraction(register.least_normal)
    step = max(power_of_two(exponent(x) - 1), least * (not register.rounds_unbounded)) / 2**register.mantissa_bits
    if mode is Rounding.STOCHASTIC:
        rounded = sign * math.floor(abs(x) / step + Fraction(noise, 2**NOISE_BITS)) * step
    else:
        rounded = round_to_integer(x / step, mode) * step
    if abs(rounded) > register.largest:
        stops = mode in (Rounding.TOWARD_ZERO, Rounding.ODD, Rounding.FLOOR if sign > 0 else Rounding.CEIL)
        held = register.largest if stops and not register.always_overflows else register.overflowed
        return Written(real(sign * held), overflowed=True)
    if register.flushes and abs(rounded) < least:
        rounded = Fraction(0)
    zero = -0.0 if sign < 0 and register.has_negative_zero else 0.0
    return Written(rounded or zero, underflowed=abs(x) < least and rounded != x)


def to_other_format(register: Register, x: Real, neighbours: Neighbours) -> Written:
    """Round to a format such as a posit, which saturates and has one zero. Rounding next to zero is underflow."""
    fmt = register.format
    assert fmt is not None
    if x != x:
        return Written(x)
    if not fmt.min_value <= x <= fmt.max_value:
        return Written(real((fmt.max_value if x > fmt.max_value else fmt.min_value) + 0.0), overflowed=is_finite(x))
    below, above, midpoint = neighbours(register, Fraction(x))
    if x in (below.number, above.number):
        return Written(x or 0.0)
    goes_up = rounds_up(situation(Fraction(x), x < 0, below, above, midpoint), register.rounding)
    return Written(
        (above if goes_up else below).number or 0.0, underflowed=x != 0 and below.number <= 0 <= above.number
    )


def on_grid(register: Register, x: Real) -> Real:
    """Round an addend to a fixed-point register's last place. Infinity becomes NaN."""
    unit = power_of_two(-register.fraction_bits)
    return round_to_integer(Fraction(x) / unit, register.rounding) * unit or 0.0 if is_finite(x) else math.nan


def to_fixed_point(register: Register, x: Real) -> Written:
    """Write x to a fixed-point register. It must be a multiple of the last place."""
    if not is_finite(x):
        return Written(math.nan)
    unit = power_of_two(-register.fraction_bits)
    held = fit(int(Fraction(x) / unit), register.bits, register.overflow) * unit
    return Written(held or 0.0, overflowed=held != x)

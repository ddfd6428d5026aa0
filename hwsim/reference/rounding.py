"""Rounding exact numbers to integers or between two values of any format, and fitting them into registers."""

import math
from fractions import Fraction
from typing import NamedTuple

from hwsim.arith.modes import NOISE_BITS, Overflow, Rounding


def power_of_two(exponent: int) -> Fraction:
    return Fraction(2) ** exponent


def round_to_integer(x: Fraction, mode: Rounding, noise: int = 0) -> int:
    down, up = math.floor(x), math.ceil(x)
    even, odd = (down, up) if down % 2 == 0 else (up, down)
    inward, outward = (down, up) if x > 0 else (up, down)
    if mode is Rounding.STOCHASTIC:
        return math.floor(x + Fraction(noise, 2**NOISE_BITS))
    directed = {Rounding.FLOOR: down, Rounding.CEIL: up, Rounding.TOWARD_ZERO: inward, Rounding.ODD: odd}
    if mode in directed:
        return directed[mode]
    if x - down != up - x:
        return down if x - down < up - x else up
    return {Rounding.NEAREST_EVEN: even, Rounding.NEAREST_AWAY: outward, Rounding.NEAREST_UP: up}[mode]


def move_point(x: int, fraction_bits: int, new_fraction_bits: int, mode: Rounding) -> int:
    """Round a fixed-point number to another count of fraction bits."""
    if fraction_bits == new_fraction_bits:
        return x
    return round_to_integer(x * power_of_two(new_fraction_bits - fraction_bits), mode)


def exponent(x: Fraction) -> int:
    """Return the e for which 2**(e − 1) <= |x| < 2**e."""
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return guess + (abs(x) >= power_of_two(guess))


def round_to_float32(number: Fraction | float) -> Fraction:
    """Round to float32 with ties to even and with subnormals. The exponent has no upper limit."""
    if (x := Fraction(number)) == 0:
        return x
    step = power_of_two(max(exponent(x) - 24, -149))
    return round_to_integer(x / step, Rounding.NEAREST_EVEN) * step


def fit(x: int, bits: int, mode: Overflow) -> int:
    """Return what a signed register holds after x is written to it. The mode `error` saturates; its caller raises."""
    half: int = 2 ** (bits - 1)
    if mode is Overflow.WRAP:
        return (x + half) % (2 * half) - half
    return max(-half, min(x, half - 1))


def bits_needed(x: int) -> int:
    """Return the width of the narrowest signed register that holds x."""
    return 1 + (~x if x < 0 else x).bit_length()


class CodedValue(NamedTuple):
    """A value of any format that lies next to the number being rounded."""

    number: Fraction
    code: int | None
    """The code is None for the value that would follow the end of the range."""


class Situation(NamedTuple):
    """The facts that decide the rounding of a number that lies strictly between two values."""

    is_negative: bool
    side: int
    """It is −1 if the number lies below the midpoint, 0 on it, and 1 above."""
    is_zero: bool
    spans_zero: bool
    parities: tuple[int | None, int | None]
    """The lowest bits of the codes below and above."""


def situation(x: Fraction, is_negative: bool, below: CodedValue, above: CodedValue, midpoint: Fraction) -> Situation:
    """Describe where x lies between two values. `is_negative` tells −0 from +0."""
    low, high = (None if value.code is None else value.code % 2 for value in (below, above))
    spans_zero = below.number.numerator < 0 < above.number.numerator
    return Situation(is_negative, 1 if x > midpoint else -(x != midpoint), x == 0, spans_zero, (low, high))


def rounds_up(at: Situation, mode: Rounding) -> bool:
    """Tell whether the number goes to the upper value, in any mode but stochastic."""
    inward, outward = at.is_negative, not at.is_negative
    inner, outer = at.parities[::-1] if at.is_negative else at.parities
    if mode in (Rounding.FLOOR, Rounding.CEIL):
        return mode is Rounding.CEIL
    if mode in (Rounding.TOWARD_ZERO, Rounding.ODD) and at.spans_zero:
        return outward  # The sign is kept.
    if mode is Rounding.TOWARD_ZERO:
        return inward
    if mode is Rounding.ODD:
        return inward if inner == 1 or outer is None else outward
    if at.side:
        return at.side > 0
    if mode is Rounding.NEAREST_UP:
        return True
    if mode is Rounding.NEAREST_AWAY or at.is_zero:
        return outward
    return inward if inner == 0 or outer == 1 else outward


def rounds_up_at_random(x: Fraction, is_negative: bool, below: Fraction, above: Fraction, noise: int) -> bool:
    """Stochastic rounding adds the draw to the magnitude, and then truncates."""
    nudge = (above - below) * Fraction(noise, 2**NOISE_BITS)
    return x - nudge > below if is_negative else x + nudge >= above

"""Rounding between two neighbouring values of any format."""

from fractions import Fraction
from typing import NamedTuple

from hwsim.arith.modes import NOISE_BITS, Rounding


class Value(NamedTuple):
    number: Fraction
    code: int | None
    """None for the value that would follow the end of the range."""


class Situation(NamedTuple):
    """All that decides the rounding of a number that lies strictly between two values."""

    is_negative: bool
    side: int
    """−1 below the midpoint, 0 on it, and 1 above."""
    is_zero: bool
    spans_zero: bool
    parities: tuple[int | None, int | None]
    """Of the codes below and above."""


def situation(x: Fraction, is_negative: bool, below: Value, above: Value, midpoint: Fraction) -> Situation:
    """`is_negative` tells the zeros apart."""
    low, high = (None if value.code is None else value.code % 2 for value in (below, above))
    spans_zero = below.number.numerator < 0 < above.number.numerator
    return Situation(is_negative, 1 if x > midpoint else -(x != midpoint), x == 0, spans_zero, (low, high))


def rounds_up(at: Situation, mode: Rounding) -> bool:
    """In every mode but stochastic."""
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
    """The draw is added to the magnitude, which is then cut."""
    nudge = (above - below) * Fraction(noise, 2**NOISE_BITS)
    return x - nudge > below if is_negative else x + nudge >= above

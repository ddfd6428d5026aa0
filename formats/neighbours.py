"""The two values of a format that a number lies between, and the one routine that chooses between them."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import NOISE_BITS, Rounding

NO_CODE = -1
TINY = math.ulp(0.0)


class Gap(NamedTuple):
    """For each magnitude: the value at or below it (inner), and the next one away from zero (outer).

    Past the largest value lies one more, with NO_CODE; rounding to it is overflow. In a format without a zero,
    the first inner value is negative: it belongs to the other sign.
    """

    inner_code: Array
    outer_code: Array
    inner: Array
    outer: Array
    midpoint: Array
    midpoint_error: Array | float = 0.0
    """What float64 could not hold of the midpoint."""


class HalfLine(NamedTuple):
    """A format's values of one sign, as magnitudes."""

    gap: Callable[[Array], Gap]
    last_code: int
    """The code that saturation gives."""


Midpoints = Callable[[Array, Array], Array | None]


def two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lacks (Knuth)."""
    total = x + y
    y_part = total - x
    return total, (x - (total - y_part)) + (y - y_part)


def table_half_line(
    table: Array, negative: bool, past_end: float | None, midpoints: Midpoints, ties_go_up: bool = False
) -> HalfLine:
    """Build a half line from the value of every code. Where codes share a value, the lowest is used."""
    codes = np.flatnonzero(np.isfinite(table))
    signed = -table[codes] if negative else table[codes]
    order = np.lexsort((codes, np.signbit(signed), signed))  # Of two zeros, the one with this sign comes first.
    values, first = np.unique(signed[order], return_index=True)
    codes, start = codes[order][first], max(int(np.searchsorted(values, 0, "right")) - 1, 0)
    last_code = int(codes[-1])
    if values[-1] <= 0:  # No value has this sign, so all but a zero are out of range.
        values, codes = np.array([0.0, TINY]), np.array([last_code if values[-1] == 0 else NO_CODE, NO_CODE])
    else:
        past_end = values[-1] + (values[-1] - values[-2]) if past_end is None else past_end
        values, codes = np.append(values[start:] + 0.0, past_end), np.append(codes[start:], NO_CODE)
    middle, error = two_sum(values[:-1] / 2, values[1:] / 2)
    if values[-1] > TINY:
        own = midpoints(-values[1:], -values[:-1]) if negative else midpoints(values[:-1], values[1:])
        if own is not None:
            middle, error = -own if negative else own, np.full_like(error, ties_go_up * (TINY if negative else -TINY))
    if values[0] > 0:  # Nothing underflows to a zero that is not there.
        codes = np.append(codes[0], codes)
        values, middle, error = (np.append(0.0, x) for x in (values, middle, error))

    def gap(magnitudes: Array) -> Gap:
        at = np.searchsorted(values[1:-1], magnitudes, "right")
        return Gap(codes[at], codes[at + 1], values[at], values[at + 1], middle[at], error[at])

    return HalfLine(gap, last_code)


def rounded_codes(half: HalfLine, magnitudes: Array, negative: bool, mode: Rounding, noise: Array | int) -> Array:
    """The codes of finite numbers of one sign; NO_CODE where they overflow."""
    gap = half.gap(magnitudes)
    goes_out = _goes_outward(gap, magnitudes, negative, mode, noise) & (magnitudes != gap.inner)
    return np.where(goes_out, gap.outer_code, gap.inner_code)


def _goes_outward(gap: Gap, x: Array, negative: bool, mode: Rounding, noise: Array | int) -> Array:
    if mode in (Rounding.FLOOR, Rounding.CEIL):
        return np.asarray(negative == (mode is Rounding.FLOOR))
    if mode is Rounding.STOCHASTIC:
        return _reaches_outer(gap, x, np.asarray(noise) / (1 << NOISE_BITS))
    spans_zero, is_last, inner_is_odd = gap.inner < 0, gap.outer_code == NO_CODE, gap.inner_code & 1 == 1
    if mode is Rounding.TOWARD_ZERO:
        return spans_zero
    if mode is Rounding.ODD:
        return np.asarray(spans_zero | ~(inner_is_odd | is_last))
    on_a_tie: Array | bool = mode is Rounding.NEAREST_AWAY or not negative
    if mode is Rounding.NEAREST_EVEN:
        on_a_tie = (x == 0) | (inner_is_odd & (is_last | (gap.outer_code & 1 == 0)))
    at_midpoint = np.where(gap.midpoint_error == 0, on_a_tie, np.less(gap.midpoint_error, 0))
    return np.where(x == gap.midpoint, at_midpoint, x > gap.midpoint)


def _reaches_outer(gap: Gap, x: Array, draw: Array) -> Array:
    """Tell exactly whether x + draw·(outer − inner) ≥ outer."""
    (width, width_error), (short, short_error) = two_sum(gap.outer, -gap.inner), two_sum(gap.outer, -x)
    reach = width * draw
    reaches = np.where(short == reach, short_error <= 0, short < reach)
    # With a width of more than 21 bits, or a tiny one, the product was rounded; fractions decide close calls.
    is_rounded = (width_error != 0) | (width.view(np.uint64) & np.uint64(0xFFFFFFFF) != 0) | (width < 2.0**-980)
    for i in np.flatnonzero(is_rounded & (np.abs(short - reach) <= np.maximum(width * 2.0**-48, TINY))):
        inner, outer = Fraction(gap.inner[i]), Fraction(gap.outer[i])
        reaches[i] = Fraction(x[i]) + Fraction(draw[i]) * (outer - inner) >= outer
    return reaches

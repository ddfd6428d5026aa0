"""The non-linear unit: what it is programmed with, and what it does to each integer.

Inputs have had their zero point subtracted. Results have not yet had theirs added, nor been clamped.
"""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple

SHIFT_GUARD_BITS = 14
MANTISSA_BITS = 16


class Scale(NamedTuple):
    multiplier: int
    shift: int


class Table(NamedTuple):
    """A lookup table. Inputs are clamped to first..last, and 2**shift of them share an entry or an interval."""

    first: int
    last: int
    shift: int
    interpolates: bool
    entries: tuple[int, ...]
    after: int


class PolynomialExp(NamedTuple):
    """I-BERT's exponential. In every curve, inputs are shifted left by `before`, and results right by `after`."""

    before: int
    ln2: int
    b: int
    c: int
    after: int


class ShiftExp(NamedTuple):
    """I-ViT's exponential. `one` is 1 at the input's scale."""

    before: int
    one: int
    after: int


class PolynomialGate(NamedTuple):
    """I-BERT's polynomial for 1 + erf, the gate of GELU."""

    before: int
    b: int
    one: int
    after: int


Exponential = Table | PolynomialExp | ShiftExp


class Logistic(NamedTuple):
    exp: Exponential
    reciprocal_bits: int
    after: int


Curve = Exponential | PolynomialGate | Logistic


class Activation(NamedTuple):
    curve: Curve
    offset: int
    times_input: bool
    scale: Scale


class Softmax(NamedTuple):
    exp: Exponential
    reciprocal_bits: int
    scale: Scale
    masked: int | None
    """The input that stands for −∞."""


class Norm(NamedTuple):
    before: int
    subtracts_mean: bool
    epsilon: int
    reciprocal_bits: int
    rsqrt: Table | None
    """A table of 2**rsqrt_bits / √m for a mantissa m. Without it, the unit takes a square root and divides."""
    rsqrt_bits: int
    after: int
    multipliers: tuple[int, ...]
    offsets: tuple[int, ...]
    shift: int


def _times_power_of_two(x: int, exponent: int) -> int:
    return int(x * 2**exponent if exponent >= 0 else x // 2**-exponent)


def _nearest(numerator: int, denominator: int) -> int:
    """Divide, and round to the nearest integer with ties up."""
    return (2 * numerator + denominator) // (2 * denominator)


def _scaled(x: int, scale: Scale) -> int:
    return _nearest(x * scale.multiplier, 2**scale.shift)


def value(curve: Curve, q: int) -> int:
    """Evaluate a curve at the input q. An exponential takes no q above 0."""
    if isinstance(curve, Table):
        index, fraction = divmod(max(curve.first, min(q, curve.last)) - curve.first, 2**curve.shift)
        result = curve.entries[index]
        if curve.interpolates:
            result = result * 2**curve.shift + fraction * (curve.entries[index + 1] - result)
    elif isinstance(curve, Logistic):
        one, small = value(curve.exp, 0), value(curve.exp, -abs(q))
        result = (one if q >= 0 else small) * (2**curve.reciprocal_bits // (one + small))
    elif isinstance(curve, PolynomialExp):
        halvings, rest = divmod(-_times_power_of_two(q, curve.before), curve.ln2)
        result = ((curve.b - rest) ** 2 + curve.c) >> halvings
    elif isinstance(curve, ShiftExp):
        x = _times_power_of_two(q, curve.before)
        halvings, rest = divmod(-(x + x // 2 - x // 16), curve.one)
        result = (2 * curve.one - rest) * 2**SHIFT_GUARD_BITS >> halvings
    else:
        x = _times_power_of_two(q, curve.before)
        erf = curve.one - (min(abs(x), curve.b) - curve.b) ** 2
        result = curve.one + (erf if x > 0 else -erf if x < 0 else 0)
    return _times_power_of_two(result, -curve.after)


def activate(unit: Activation, q: int) -> int:
    return _scaled((value(unit.curve, q) - unit.offset) * (q if unit.times_input else 1), unit.scale)


def softmax(unit: Softmax, row: Sequence[int]) -> list[int]:
    """A row that is wholly masked gives zeros."""
    largest = max(row)
    powers = [0 if q == unit.masked else value(unit.exp, q - largest) for q in row]
    reciprocal = 2**unit.reciprocal_bits // max(sum(powers), 1)
    return [_scaled(power * reciprocal, unit.scale) for power in powers]


def normalize(unit: Norm, row: Sequence[int]) -> list[int]:
    shifted = [_times_power_of_two(q, unit.before) for q in row]
    mean = _nearest(sum(shifted), len(row)) if unit.subtracts_mean else 0
    squares = max(sum((q - mean) ** 2 for q in shifted) + unit.epsilon, 1)
    if unit.rsqrt is None:
        factor = 2**unit.reciprocal_bits // isqrt(squares)
    else:
        pairs = (squares.bit_length() + 1 - MANTISSA_BITS) // 2
        root = value(unit.rsqrt, _times_power_of_two(squares, -2 * pairs))
        factor = _times_power_of_two(root, unit.reciprocal_bits - unit.rsqrt_bits - pairs)
    return [
        _nearest((q - mean) * factor // 2**unit.after * multiplier + offset, 2**unit.shift)
        for q, multiplier, offset in zip(shifted, unit.multipliers, unit.offsets, strict=True)
    ]

"""TFLite's operators beside the array: what each is programmed with, and what it does to integers.

The constants and the order of the roundings are those of LiteRT's reference kernels and of gemmlowp.
Inputs have had their zero points subtracted. Results have not yet had theirs added, nor been clamped.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from hwsim.arith.modes import Overflow, Rounding
from hwsim.reference.rounding import fit, power_of_two, round_to_float32, round_to_integer

# gemmlowp's constants. These have 31 fraction bits: exp(−1/8), 1/3, √½, and exp(−2**i) for i from −2 to 4.
EXP_OF_AN_EIGHTH, THIRD, ROOT_HALF = 1895147668, 715827883, 1518500250
EXP_OF_POWERS = (1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242)
# The first guess at 1/d is 48/17 − 32/17·d, with 29 fraction bits.
GUESS_OFFSET, GUESS_SLOPE = 1515870810, -1010580540


class Multiplier(NamedTuple):
    """The real number multiplier·2**(exponent − 31). In hard-swish it has 16 bits, and 15 takes the place of 31."""

    multiplier: int
    exponent: int


class Rescale(NamedTuple):
    scale: Multiplier


class Multiply(NamedTuple):
    scale: Multiplier


class Add(NamedTuple):
    """Both terms are shifted left and brought to a common scale. `sign` is −1 for a difference."""

    left_shift: int
    first: Multiplier
    second: Multiplier
    sign: int
    is_squared: bool
    scale: Multiplier


class Mean(NamedTuple):
    """Its operands are a sum and the number of its terms."""

    scale: Multiplier


class Pool(NamedTuple):
    """Its operands are a sum and the number of its terms. Ties go away from code 0, and so depend on `zero_point`."""

    zero_point: int
    scale: Multiplier


class LeakyRelu(NamedTuple):
    """With a second operand, which multiplies the negative inputs, it is PReLU."""

    positive: Multiplier
    negative: Multiplier
    sign: int


class HardSwish(NamedTuple):
    gate: Multiplier
    scale: Multiplier


class Rsqrt(NamedTuple):
    scale: Multiplier
    largest: int
    """The result for inputs that are not positive."""


class Lookup(NamedTuple):
    """A table with an entry for every input from `first` on, or with one for every 128 if it `interpolates`."""

    first: int
    interpolates: bool
    entries: tuple[int, ...]


class Sigmoid(NamedTuple):
    """The 16-bit logistic function or tanh. Entry i is 2**16 / (1 + exp(−i/24))."""

    multiplier: int
    shift: int
    is_tanh: bool
    entries: tuple[int, ...]


class Softmax8(NamedTuple):
    """An input more than `radius` below its row's largest counts as −∞. The results have `bits` fraction bits."""

    scale: Multiplier
    radius: int
    bits: int


class Softmax16(NamedTuple):
    """`entries` holds two interpolated tables: exp(x) from −10 to 0, and then 1/x from 1 to 2."""

    scale: Multiplier
    entries: tuple[int, ...]


Pointwise = Rescale | Multiply | Add | Mean | Pool | LeakyRelu | HardSwish | Rsqrt | Lookup | Sigmoid
Settings = Pointwise | Softmax8 | Softmax16


def _ties_up(x: int, shift: int) -> int:
    return round_to_integer(x / power_of_two(shift), Rounding.NEAREST_UP)


def _ties_away(x: int, shift: int) -> int:
    return round_to_integer(x / power_of_two(shift), Rounding.NEAREST_AWAY)


def _saturated(x: int, bits: int = 32) -> int:
    return fit(x, bits, Overflow.SATURATE)


def _times(a: int, b: int) -> int:
    """The high word of a doubled 32-bit product."""
    return _ties_up(a * b, 31)


def scaled(x: int, by: Multiplier) -> int:
    """TFLite's double rounding: to the product's high word with ties up, and then the rest with ties away."""
    return _ties_away(_times(x << max(by.exponent, 0), by.multiplier), max(-by.exponent, 0))


def _mean(unit: Mean, total: int, count: int) -> int:
    multiplier, exponent = unit.scale
    spare = min(count.bit_length() - 1, 32, 31 + exponent)
    return scaled(total, Multiplier(multiplier * 2**spare // count, exponent - spare))


def _hard_swish(unit: HardSwish, q: int) -> int:
    x, (multiplier, exponent) = q * 128, unit.gate
    if exponent > 0:
        gate = _saturated(2 * _ties_up(_saturated(x * 2 ** (exponent - 1), 16) * multiplier, 15), 16)
    else:
        gate = _ties_away(_ties_up(x * multiplier, 15), -exponent)
    product = Fraction((gate + 2**15) // 2 * _ties_up(x * unit.scale.multiplier, 15), 2**15)
    return _ties_away(round_to_integer(product, Rounding.TOWARD_ZERO), -unit.scale.exponent)


def _reciprocal_root(q: int) -> Multiplier:
    """1/√q by five steps of Newton's method, with 28 fraction bits."""
    if q == 1:
        return Multiplier(2**31 - 1, 0)
    exponent = -11
    while q < 2**27:
        q, exponent = 4 * q, exponent + 1
    half, x = _ties_away(q // 2, 1), 2**28
    for _ in range(5):
        cube = _saturated(_times(_times(x, x), x) * 2**6)
        x = _saturated((_times(3 * 2**27, x) - _times(half, cube)) * 2**3)
    return Multiplier(_times(x, ROOT_HALF) << max(exponent, 0), min(exponent, 0))


def _rsqrt(unit: Rsqrt, q: int) -> int:
    if q <= 0:
        return unit.largest
    root = scaled(1, (found := _reciprocal_root(q))._replace(exponent=found.exponent + 20))
    return scaled(root, unit.scale._replace(exponent=unit.scale.exponent - 20))


def _interpolated(entries: Sequence[int], at: int) -> int:
    index, fraction = divmod(at, 128)
    return entries[index] + _ties_up((entries[index + 1] - entries[index]) * fraction, 7)


def _sigmoid(unit: Sigmoid, q: int) -> int:
    x, bits = _ties_up(q * unit.multiplier, unit.shift), 8 if unit.is_tanh else 9
    index, fraction = divmod(abs(x), 2**bits)
    if index < 255:
        y = unit.entries[index] * (2**bits - fraction) + unit.entries[index + 1] * fraction
    else:
        y = 0xFFFF * 2**8 if unit.is_tanh else 0x7FFF * 2**10
    if unit.is_tanh:
        return _ties_up(y - 2**23, 8) * (1 if x >= 0 else -1)
    return _ties_up(y, 10) if x >= 0 else 2**15 - _ties_up(y, 10)


def pointwise(unit: Pointwise, q: int, other: int = 1) -> int:
    """Compute one result from an input, and from a second operand if the unit has one."""
    match unit:
        case Rescale() | Multiply():
            return scaled(q * other, unit.scale)
        case Add():
            first, second = (scaled(x * 2**unit.left_shift, by) for x, by in ((q, unit.first), (other, unit.second)))
            total = first + unit.sign * second
            return scaled(total * total if unit.is_squared else total, unit.scale)
        case Mean():
            return _mean(unit, q, other)
        case Pool():
            code = round_to_integer(Fraction(q, other) + unit.zero_point, Rounding.NEAREST_AWAY)
            return scaled(code - unit.zero_point, unit.scale)
        case LeakyRelu():
            return scaled(q, unit.positive) if q >= 0 else unit.sign * scaled(q * other, unit.negative)
        case HardSwish():
            return _hard_swish(unit, q)
        case Rsqrt():
            return _rsqrt(unit, q)
        case Lookup():
            return _interpolated(unit.entries, q - unit.first) if unit.interpolates else unit.entries[q - unit.first]
        case Sigmoid():
            return _sigmoid(unit, q)


def _exp(a: int) -> int:
    """exp(a), with 31 fraction bits, of an a ≤ 0 with 26: a Taylor series around −1/8, times whole quarters."""
    if a == 0:
        return 2**31 - 1
    quarters, rest = divmod(a, 2**24)
    x = (rest - 2**23) * 2**5
    square = _times(x, x)
    tail = _times(_ties_away(_times(square, square), 2) + _times(square, x), THIRD)
    result = EXP_OF_AN_EIGHTH + _times(EXP_OF_AN_EIGHTH, x + _ties_away(tail + square, 1))
    for bit, factor in enumerate(EXP_OF_POWERS):
        if (-1 - quarters) // 2**bit % 2:
            result = _times(result, factor)
    return result


def _reciprocal(mantissa: int) -> int:
    """1/m for m from 1 to 2, both with 31 fraction bits, by three steps of Newton's method."""
    half = mantissa // 2
    x = GUESS_OFFSET + _times(half, GUESS_SLOPE)
    for _ in range(3):
        x += 4 * _times(x, 2**29 - _times(half, x))
    return _saturated(2 * x)


def _softmax8(unit: Softmax8, distances: Sequence[int]) -> list[int]:
    powers = [_exp(scaled(-distance, unit.scale)) if distance <= unit.radius else 0 for distance in distances]
    total = sum(_ties_away(power, 12) for power in powers)
    reciprocal = _reciprocal(total * 2**32 // 2 ** total.bit_length())
    return [_ties_away(_times(reciprocal, power), total.bit_length() + 11 - unit.bits) for power in powers]


def _softmax16(unit: Softmax16, distances: Sequence[int]) -> list[int]:
    exp, inverse = unit.entries[:513], unit.entries[513:]
    powers = [_interpolated(exp, max(scaled(-distance, unit.scale) + 2**16 - 1, 0)) for distance in distances]
    length = sum(powers).bit_length()
    reciprocal = _interpolated(inverse, min(_ties_up(sum(powers), length - 17) - 2**16, 2**16 - 1))
    return [_ties_up(power * reciprocal, length - 1) for power in powers]


def softmax(unit: Softmax8 | Softmax16, row: Sequence[int]) -> list[int]:
    largest = max(row)
    distances = [largest - q for q in row]
    return _softmax8(unit, distances) if isinstance(unit, Softmax8) else _softmax16(unit, distances)


def _position(output: int, length: int, size: int, align_corners: bool, half_pixel: bool, signed: bool) -> Fraction:
    """Where an output's centre lies among the pixels of one axis."""
    stride = Fraction(length - 1, size - 1) if align_corners and size > 1 else Fraction(length, size)
    half = Fraction(half_pixel, 2)
    if not signed:
        return round_to_float32(round_to_float32((output + half) * round_to_float32(stride)) - half)
    fixed = round_to_integer(stride * 1024, Rounding.NEAREST_UP)
    return Fraction(math.floor((output + half) * fixed), 1024) - half


def resize(
    image: Sequence[Sequence[int]], size: Sequence[int], align_corners: bool, half_pixel: bool, signed: bool
) -> list[list[int]]:
    """Interpolate codes, which keep their zero point. Signed ones sum exactly, and unsigned ones in float32."""
    rounded = Fraction if signed else round_to_float32

    def taps(output: int, length: int, count: int) -> list[tuple[int, Fraction]]:
        at = _position(output, length, count, align_corners, half_pixel, signed)
        near, far = (max(0, min(pixel, length - 1)) for pixel in (math.floor(at), math.ceil(at)))
        return [(near, rounded(1 - rounded(at - near))), (far, rounded(at - near))]

    def pixel(y: int, x: int) -> int:
        total = Fraction(0)
        for col, across in taps(x, len(image[0]), size[1]):
            for row, down in taps(y, len(image), size[0]):
                total = rounded(total + rounded(rounded(image[row][col] * down) * across))
        return round_to_integer(total, Rounding.NEAREST_AWAY) if signed else int(rounded(total + Fraction(1, 2)))

    return [[pixel(y, x) for x in range(size[1])] for y in range(size[0])]

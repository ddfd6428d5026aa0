"""What follows the array: readout, requantization, and the elementwise unit. Results are not yet clamped."""

import math
from collections.abc import Sequence
from fractions import Fraction

from hwsim.arith.modes import Overflow, Rounding
from hwsim.reference.reals import Real, add, multiply, real
from hwsim.reference.rounding import bits_needed, exponent, fit, power_of_two, round_to_float32, round_to_integer
from hwsim.spec.sections import Elementwise, Requantize, RequantizeMethod


def read_out(stage: Requantize, register: int) -> tuple[int, bool]:
    """Return the number that leaves the accumulator, and whether it saturated."""
    exact = register / power_of_two(stage.readout_shift)
    if stage.readout_guard_bits is not None:
        exact -= exact % power_of_two(-stage.readout_guard_bits)
    shifted = round_to_integer(exact, stage.readout_rounding)
    held = fit(shifted, stage.readout_bits, Overflow.SATURATE)
    return held, held != shifted


def add_bias(x: int, bias: int) -> tuple[int, bool]:
    held = fit(x + bias, 64, Overflow.SATURATE)
    return held, held != x + bias


def shifted_bias(bias: int, bits: int, least: int, most: int) -> int:
    """Round a bias to an operand of so many bits, times a power of two that suits all channels' biases."""
    unit = 1 << max(bits_needed(least) - bits, bits_needed(most) - bits, 0)
    return fit(round_to_integer(Fraction(bias, unit), Rounding.NEAREST_EVEN), bits, Overflow.SATURATE) * unit


def rectify(x: float) -> float:
    return 0 if x < 0 else x


def _float32(x: Real) -> Real:
    """Round to float32 with ties to even. A number past the range becomes infinite, and one below it keeps its sign."""
    if not isinstance(x, Fraction):
        return x
    rounded = round_to_float32(x)
    return rounded if 0 < abs(rounded) < 2**128 else (math.inf if rounded else 0.0) * (1 if x > 0 else -1)


def scale_in_float32(x: float, scale: float) -> float:
    return float(_float32(multiply(_float32(real(x)), _float32(real(scale)))))


def scale_in_float64(x: int, scale: float) -> float:
    """Multiply in float64, which Python's floats are, and round the product to float32."""
    return float(_float32(real(float(x) * scale)))


def add_in_float32(x: float, offset: float) -> float:
    return float(_float32(add(_float32(real(x)), real(offset))))


def _full_width_shift(scale: Fraction, bits: int) -> int:
    """Return the shift at which the multiplier just fills a signed register."""
    shift = bits - 1 - exponent(scale)
    return shift - 1 if _multiplier(scale, shift) == 2 ** (bits - 1) else shift


def _multiplier(scale: Fraction, shift: int) -> int:
    return round_to_integer(scale * power_of_two(shift), Rounding.NEAREST_AWAY)


def _shared_shift(scales: Sequence[Fraction], bits: int) -> int:
    """Return the longest shift at which all multipliers fit."""
    shift = _full_width_shift(max(map(abs, scales)), bits) + 1
    return shift if all(bits_needed(_multiplier(scale, shift)) <= bits for scale in scales) else shift - 1


def _reduced(stage: Requantize, multiplier: int) -> int:
    """Round a multiplier to its top `reduced_bits`, with ties up."""
    if stage.reduced_bits is None or stage.reduced_bits >= stage.multiplier_bits:
        return multiplier
    unit = 1 << stage.multiplier_bits - stage.reduced_bits
    top = round_to_integer(Fraction(multiplier, unit), Rounding.NEAREST_UP)
    return fit(top, stage.reduced_bits, Overflow.SATURATE) * unit


def requantize(stage: Requantize, x: int, scale: float, noise: int, least: float = 0.0, most: float = 0.0) -> int:
    """`least` and `most` are the ends of all channels' scales, which set a shared shift."""
    if stage.method is RequantizeMethod.FLOAT32:
        scaled = round_to_float32(x) * round_to_float32(scale)
        return round_to_integer(round_to_float32(scaled), stage.rounding, noise)
    if stage.method is RequantizeMethod.FLOAT64:
        return round_to_integer(Fraction(float(x) * scale), stage.rounding, noise)
    if not (exact := Fraction(scale)):
        return 0
    if stage.shift is not None:
        shift = stage.shift
    elif stage.shared_shift:
        shift = _shared_shift([exact, Fraction(least), Fraction(most)], stage.multiplier_bits)
    else:
        shift = _full_width_shift(abs(exact), stage.multiplier_bits)
    if stage.shift is None and shift > stage.max_shift:
        if stage.flush_small_scales:
            return 0
        shift = stage.max_shift
    product = x * _reduced(stage, _multiplier(exact, shift))
    if stage.double_rounding:
        first = min(shift, stage.multiplier_bits - 1)
        product, shift = round_to_integer(product / power_of_two(first), Rounding.NEAREST_UP), shift - first
    return round_to_integer(product / power_of_two(shift), stage.rounding, noise)


def combine(unit: Elementwise, terms: Sequence[tuple[int, float]], offset: float) -> int:
    """Compute Σ x·ratio + offset with multipliers that share one shift, and round once."""
    largest = max(*(abs(Fraction(ratio)) for _, ratio in terms), abs(Fraction(offset)) / 2**28)
    shift = min(_full_width_shift(largest, unit.multiplier_bits), 62) if largest else 0
    total = sum(x * _multiplier(Fraction(ratio), shift) for x, ratio in terms)
    return round_to_integer((total + _multiplier(Fraction(offset), shift)) / power_of_two(shift), unit.rounding)

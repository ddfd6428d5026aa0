"""The float32 steps of software runtimes. Results count from the output's zero point, and are not yet clamped."""

from collections.abc import Sequence
from fractions import Fraction

from hwsim.arith.modes import Rounding
from hwsim.reference.rounding import exponent, power_of_two, round_to_integer
from hwsim.reference.rounding import round_to_float32 as _f32
from hwsim.spec.sections import Average, Division, Elementwise, QuantizeMethod, Sum

Code = tuple[int, int, float]
"""A code, its zero point and its scale."""


def _nearest(x: Fraction) -> int:
    return round_to_integer(x, Rounding.NEAREST_EVEN)


def divided(division: Division, x: float, scale: float) -> Fraction:
    """Divide x by a scale in float32, directly or by multiplying with the reciprocal."""
    return _f32(_f32(x) * _f32(1 / _f32(scale)) if division is Division.RECIPROCAL else _f32(x) / _f32(scale))


def quantize(method: QuantizeMethod, x: float, scale: float, zero_point: int) -> int:
    if method is QuantizeMethod.FUSED:
        return _nearest(_f32(Fraction(x) * _f32(1 / _f32(scale)) + _f32(zero_point))) - zero_point
    if method is QuantizeMethod.UNFUSED:
        return _nearest(_f32(divided(Division.RECIPROCAL, x, scale) + _f32(zero_point))) - zero_point
    if method is QuantizeMethod.DIVIDE:
        return _nearest(divided(Division.FLOAT32, x, scale))
    if method is QuantizeMethod.TFLITE:
        return round_to_integer(divided(Division.FLOAT32, x, scale), Rounding.NEAREST_AWAY)
    return _nearest(_f32(Fraction(x) * _f32(1 / scale)))


def add(unit: Elementwise, method: Sum, codes: Sequence[Code], scale: float, zero_point: int) -> int:
    """Add two codes, or rescale one, by any method but `multiplier`."""
    if method is Sum.DEQUANTIZED:
        total = _f32(sum(_f32(_f32(s) * _f32(q) - _f32(_f32(z) * _f32(s))) for q, z, s in codes))
        return _nearest(_f32(total * _f32(1 / _f32(scale))))
    ratios = [divided(Division.FLOAT32, s, scale) for _, _, s in codes]
    if method is Sum.FLOAT32_RATIOS:
        step = power_of_two(max(exponent(max(ratios)) + 1 - unit.multiplier_bits, -62))
        total = step * sum((q - z) * _nearest(ratio / step) for (q, z, _), ratio in zip(codes, ratios, strict=True))
        return round_to_integer(total, unit.rounding)
    zeros = Fraction(0)
    for (_, z, _), ratio in zip(codes[::-1], ratios[::-1], strict=True):
        zeros = _f32(_f32(z) * ratio + zeros)
    total = _f32(_f32(zero_point) - zeros)
    for (q, _, _), ratio in zip(codes[::-1], ratios[::-1], strict=True):
        total = _f32(_f32(q) * ratio + total)
    return _nearest(total) - zero_point


def average(method: Average, total: int, count: int, own_scale: float, scale: float, zero_point: int) -> int:
    """Average `count` codes. `total` is the sum of their distances from their zero point."""
    if method is Average.FLOAT32:
        ratio = _f32(_f32(own_scale) / _f32(_f32(scale) * _f32(count)))
    else:
        ratio = _f32(divided(Division.FLOAT32, own_scale, scale) / _f32(count))
    if method is Average.FUSED:
        return _nearest(_f32(_f32(total) * ratio + _f32(zero_point))) - zero_point
    return _nearest(_f32(_f32(total) * ratio))

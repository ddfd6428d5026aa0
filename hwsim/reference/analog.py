"""One output of an analog array, from its programmed cells. Each step on floats is rounded to float32, as written."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from hwsim.arith import series
from hwsim.reference.rounding import bits_needed, exponent, fit, power_of_two
from hwsim.reference.rounding import round_to_float32 as _f32
from hwsim.spec import Spec
from hwsim.spec.slicing import Digits

Float = Fraction | float | int
_MOST_VALUE = 2**30


class Column(NamedTuple):
    """A column holds one weight slice for one group of active rows. Its cells are in fixed point."""

    cells: Sequence[int]
    far_cells: Sequence[int]
    """Each cell times its share of the IR drop, which grows with its distance from the ADC."""
    gain: float
    offset: float
    bow: float
    bend: float
    sigma: float
    value_step: float
    value_low: float
    noise_key: int
    table_key: int
    table: Sequence[Sequence[int]]
    """Each row of `adc.table`, as the number of 32-bit draws that lie below each code but the first."""


class SliceSettings(NamedTuple):
    """The ADC range, wire load and cell noise that the columns of one weight slice share."""

    low_edge: float
    high_edge: float
    step: float
    middle: float
    per_half_range: float
    load_scale: float
    cell_variance: float


class MacroSettings(NamedTuple):
    """The ADC settings that all columns of a macro share."""

    adcs: Sequence[SliceSettings]
    thresholds: Sequence[float]
    values: Sequence[float]
    table_edges: Sequence[float]
    measured: Sequence[Sequence[float]]


class AnalogDot(NamedTuple):
    register: int
    overflows: int
    bits_needed: int
    codes: list[int]
    clipped: int
    unmeasured: int


def _fma(x: Float, y: Float, z: Float = 0) -> Fraction:
    return _f32(Fraction(x) * Fraction(y) + Fraction(z))


def _root(x: Fraction) -> Fraction:
    """Take a float32 square root. float64 has enough bits for the second rounding to change nothing."""
    return _f32(math.sqrt(x))


def _polynomial(coefficients: Sequence[float], x: Fraction) -> Fraction:
    result = Fraction(0)
    for coefficient in reversed(coefficients):
        result = _fma(result, x, _f32(coefficient))
    return result


def _within(x: Fraction, limit: int) -> Fraction:
    return max(Fraction(-limit), min(x, Fraction(limit)))


def normal(bits: int) -> Fraction:
    """Turn 32 bits into a normal draw. The top bit is the sign; the rest, made odd, is the tail's share of 2**32."""
    tail = _f32(bits % 2**31 | 1)
    octave = exponent(tail) - 1
    rarity = _f32(Fraction(31 + series.NORMAL_SHIFT) - octave - _polynomial(series.LOG2, tail / 2**octave))
    return _polynomial(series.NORMAL, _root(rarity)) * (-1 if bits >> 31 else 1)


def hash32(key: int, position: int) -> int:
    """Return the top 32 bits of SplitMix64 at a position in the key's stream."""
    state = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * factor % 2**64
    return (state ^ state >> 31) >> 32


def draw(read_key: int, conversion: int, column_key: int) -> int:
    """Return 32 random bits for one conversion. The lowbias32 hash sets its columns apart."""
    bits = hash32(read_key, conversion) ^ column_key % 2**32
    for factor, shift in zip(series.MIXERS, (15, 16), strict=True):
        bits = bits * factor % 2**32
        bits ^= bits >> shift
    return bits


def digits_of(cut: Digits, x: int) -> list[int]:
    source, sign = (abs(x), (x > 0) - (x < 0)) if cut.has_signs else (x - cut.base, 1)
    digits = [sign * (source // 2**digit.shift % 2**digit.bits) for digit in cut.digits]
    return [1 if bit else -1 for bit in digits] if cut.is_xnor else digits


def _dot(x: Sequence[int], y: Sequence[int]) -> int:
    return sum(u * v for u, v in zip(x, y, strict=True))


def _adc_input(adc: SliceSettings, column: Column, x: Sequence[int], unit: Fraction, z: Fraction) -> Fraction:
    s = _f32(_dot(x, column.cells)) * unit
    if adc.load_scale:
        load = _fma(_f32(_dot([*map(abs, x)], [*map(abs, column.cells)])), adc.load_scale)
        s = _fma(-_within(_polynomial(series.IR_DROP, load), 1), _f32(_dot(x, column.far_cells)) * unit, s)
    y = _fma(s, column.gain, column.offset)
    u = _within(_fma(_f32(y - Fraction(adc.middle)), adc.per_half_range), 1)
    y = _fma(_fma(-u, u, 1), _fma(column.bend, u, column.bow), y)
    sigma = Fraction(column.sigma)
    if adc.cell_variance:
        sigma = _root(_fma(_f32(_dot(x, x)), adc.cell_variance, _fma(sigma, sigma)))
    return _fma(z, sigma, y)


def _code(macro: MacroSettings, adc: SliceSettings, column: Column, y: Fraction, levels: int, bits: int) -> int:
    if column.table:
        return bisect_right(column.table[bisect_right(macro.table_edges, y)], bits)
    if macro.thresholds:
        return bisect_right(macro.thresholds, y)
    return max(0, min(math.floor(_f32(_f32(y - Fraction(adc.low_edge)) / Fraction(adc.step))), levels - 1))


def analog_dot(
    spec: Spec,
    macro: MacroSettings,
    inputs: Sequence[Sequence[int]],
    columns: Sequence[Sequence[Column]],
    read_key: int,
    start: int,
    finish: int,
) -> AnalogDot:
    """Compute one output. `inputs` and `columns` have an entry for each group of active rows."""
    slicing, levels = spec.slicing, spec.adc.level_count
    unit, addends, codes, clipped, unmeasured = power_of_two(-slicing.fraction_bits), [start], list[int](), 0, 0
    for rows, slices in zip(inputs, columns, strict=True):
        total, by_row = slicing.weights.constant * sum(rows), [digits_of(slicing.inputs, x) for x in rows]
        for step, input_digit in enumerate(slicing.inputs.digits):
            x = [digits[step] for digits in by_row]
            for weight_digit, adc, column in zip(slicing.weights.digits, macro.adcs, slices, strict=True):
                y = _adc_input(adc, column, x, unit, normal(draw(read_key, len(codes), column.noise_key)))
                exact = _dot(x, column.cells)
                unmeasured += bool(macro.measured) and not any(
                    low <= _f32(exact) * unit <= high for low, high in macro.measured
                )
                if levels is None:
                    whole = math.floor(exact * unit)
                    code = value = whole + round(_within(_f32(_fma(y, column.value_step) - _f32(whole)), _MOST_VALUE))
                else:
                    code = _code(macro, adc, column, y, levels, draw(read_key, len(codes), column.table_key))
                    level = macro.values[code] if macro.values else code
                    value = round(_within(_fma(level, column.value_step, column.value_low), _MOST_VALUE))
                    clipped += not adc.low_edge <= y <= adc.high_edge
                codes.append(code)
                total += value * input_digit.weight * weight_digit.weight
        addends.append(round(Fraction(total, 2**slicing.weights.halvings)))

    register = unlimited = overflows = 0
    widest = 1
    for addend in (*addends, finish):
        held = fit(register + addend, spec.accumulator.bits, spec.accumulator.overflow)
        register, overflows, unlimited = held, overflows + (held != register + addend), unlimited + addend
        widest = max(widest, bits_needed(unlimited))
    return AnalogDot(register, overflows, widest, codes, clipped, unmeasured)

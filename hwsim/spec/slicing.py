"""How an analog macro takes its operands: cut into digits, each in a column or a pass of its own."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.formats import Codebook
from hwsim.formats.spans import span_of
from hwsim.spec.analog import SignedInputs, WeightMapping
from hwsim.spec.arrays import array_of
from hwsim.spec.sections import LayerSettings, Operands, ZeroPoints

MOST_CELL, MOST_SUM = (1 << 15) - 1, (1 << 30) - 1


class Digit(NamedTuple):
    """Bits `shift` to `shift + bits` of a number. It counts `weight` times, and lies from `low` to `high`."""

    shift: int
    bits: int
    weight: int
    low: int
    high: int


class Digits(NamedTuple):
    """A number x is (Σ weight·digit + `constant`) / 2**`halvings`. The least significant digit comes first."""

    digits: tuple[Digit, ...]
    has_signs: bool = False
    """Whether the digits are those of |x|, each with x's sign."""
    base: int = 0
    """Otherwise, they are those of x − base in two's complement."""
    is_xnor: bool = False
    """Each bit is then a digit of ±1."""
    constant: int = 0
    halvings: int = 0

    def of(self, x: Array) -> Array:
        """Cut numbers into digits, which run along a new first axis."""
        wide = x.astype(np.int32)
        source = np.abs(wide) if self.has_signs else wide - self.base
        digits = np.stack([source >> digit.shift & (1 << digit.bits) - 1 for digit in self.digits])
        return np.asarray(digits * np.sign(wide) if self.has_signs else 2 * digits - 1 if self.is_xnor else digits)

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest number that the digits can stand for."""
        top = self.digits[-1]
        if self.has_signs:
            most = (max(-top.low, top.high) + 1 << top.shift) - 1
            return -most * (top.low < 0), most * (top.high > 0)
        if top.weight < 0:
            return top.weight, -top.weight - 1
        return self.base, self.base + (top.high + 1 << top.shift) - 1

    @property
    def full_scales(self) -> list[int]:
        """Each digit's largest magnitude."""
        return [max(-digit.low, digit.high) for digit in self.digits]

    @property
    def most(self) -> int:
        return max(self.full_scales)


def _cut(most: int, bits: int | None, low: int = 0, high: int = 1) -> tuple[Digit, ...]:
    """Lay out digits for magnitudes up to `most`. A digit's range is its largest value times `low` and `high`."""
    width = max(most.bit_length(), 1)
    shifts = range(0, width, bits or width)
    largest = (min((1 << (bits or width)) - 1, max(most >> shift, 1)) for shift in shifts)
    return tuple(
        Digit(s, min(bits or width, width - s), 1 << s, low * n, high * n) for s, n in zip(shifts, largest, strict=True)
    )


def _signed(low: int, high: int, bits: int | None) -> Digits:
    return Digits(_cut(max(-low, high), bits, -(low < 0), high > 0), has_signs=True)


def _twos_complement(low: int, high: int, bits: int | None) -> Digits:
    """The sign bit has a digit of its own."""
    if low >= 0:
        return Digits(_cut(high, bits))
    top = max(~low, high).bit_length()
    return Digits((*(_cut((1 << top) - 1, bits) if top else ()), Digit(top, 1, -(1 << top), 0, 1)))


def _range(spec: LayerSettings, port: Operands) -> tuple[int, int]:
    span = span_of(port.number_format)
    has_zero_point = hasattr(port.number_format, "signed") and not (port.rule.symmetric and span.low < 0)
    if spec.zero_points is ZeroPoints.SUBTRACT and has_zero_point:
        return span.low - span.high, span.high - span.low
    return span.low, span.high


def _weight_digits(spec: LayerSettings) -> Digits:
    (low, high), mapping, bits = _range(spec, spec.weights), spec.macro.mapping, spec.macro.cell_bits
    if mapping is WeightMapping.TWOS_COMPLEMENT:
        return _twos_complement(low, high, bits)
    if mapping is WeightMapping.OFFSET:
        return Digits(_cut(high - low, bits), base=low, constant=low)
    fmt = spec.weights.number_format
    is_binary = isinstance(fmt, Codebook) and (low, high, fmt.has_zero) == (-1, 1, False)
    if mapping is WeightMapping.DIFFERENTIAL or is_binary:
        return _signed(low, high, bits)
    digits = _cut(high - low, 1, -1)
    return Digits(digits, base=low, is_xnor=True, constant=2 * low + (1 << len(digits)) - 1, halvings=1)


class Slicing(NamedTuple):
    inputs: Digits
    weights: Digits
    active_rows: int
    outputs_per_macro: int
    cells_per_column: int
    """2 where a column is a pair of bit lines."""
    fraction_bits: int
    """A cell holds its digit to 2**-fraction_bits."""
    cell_limit: int
    """The largest cell in those units, chosen so that no sum over the active rows can pass `MOST_SUM`."""

    @property
    def counts(self) -> tuple[int, int]:
        """The number of input passes, and the number of weight slices."""
        return len(self.inputs.digits), len(self.weights.digits)

    def sum_range(self, weight_digit: Digit) -> tuple[int, int]:
        """Return the range of an ideal column's sums, over all passes."""
        ends = [x * w for digit in self.inputs.digits for x in digit[3:] for w in weight_digit[3:]]
        return self.active_rows * min(ends), self.active_rows * max(ends)


def slicing_of(spec: LayerSettings) -> Slicing:
    macro, (low, high) = spec.macro, _range(spec, spec.inputs)
    cut = _signed if macro.signed_inputs is SignedInputs.BIPOLAR else _twos_complement
    inputs, weights, rows = cut(low, high, macro.dac_bits), _weight_digits(spec), macro.active_rows or spec.array.rows
    limit = min(MOST_CELL, MOST_SUM // (rows * inputs.most))
    is_pair = macro.mapping in (WeightMapping.DIFFERENTIAL, WeightMapping.XNOR)
    fraction_bits = (limit // (2 * weights.most)).bit_length() - 1  # Room for a cell at twice its range.
    return Slicing(inputs, weights, rows, spec.array.cols // len(weights.digits), 1 + is_pair, fraction_bits, limit)


def covering(low: float, high: float, levels: int) -> tuple[float, float]:
    """The lowest and highest level of an ADC for sums in this range. One level is at 0, and steps are at least 1."""
    if low < 0 < high and levels == 2:
        return min(low, -high), max(-low, high)
    if low < 0 < high:
        below = min(max(round((levels - 1) * low / (low - high)), 1), levels - 2)
    else:
        below = 0 if low >= 0 else levels - 1
    step = max(-low / max(below, 1), high / max(levels - 1 - below, 1), 1)
    return -below * step + 0.0, (levels - 1 - below) * step


def adc_ends(spec: LayerSettings, slicing: Slicing) -> list[tuple[float, float]]:
    """For each weight digit, the value of its ADC's lowest and highest code. A calibrated range is full until fixed."""
    adc, count = spec.adc, len(slicing.weights.digits)
    if adc.thresholds is not None:
        return [tuple(adc_values(spec)[[0, -1]].tolist())] * count
    if adc.low is not None and adc.high is not None:
        return list(zip(*(np.broadcast_to(array_of(end), count).tolist() for end in (adc.low, adc.high)), strict=True))
    ranges = map(slicing.sum_range, slicing.weights.digits)
    return [(low, high) if adc.level_count is None else covering(low, high, adc.level_count) for low, high in ranges]


def adc_values(spec: LayerSettings) -> Array:
    """Return the levels of an ADC with thresholds. Unless given, each lies midway between its two thresholds."""
    assert spec.adc.thresholds is not None
    if spec.adc.values is not None:
        return array_of(spec.adc.values)
    inner = np.atleast_1d(array_of(spec.adc.thresholds))
    first, last = np.diff(inner)[[0, -1]] if len(inner) > 1 else (2, 2)
    edges = np.concatenate([[inner[0] - first], inner, [inner[-1] + last]])
    return np.asarray((edges[1:] + edges[:-1]) / 2)

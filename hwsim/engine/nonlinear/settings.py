"""Turning real scales into the integers that the unit is programmed with."""

import math
from collections.abc import Callable

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.series import LN_2, SQRT_HALF
from hwsim.engine.multipliers import requantizer_settings
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import OperandError
from hwsim.reference import nonlinear as unit_of
from hwsim.reference.nonlinear import (
    MANTISSA_BITS,
    Activation,
    Exponential,
    Logistic,
    Norm,
    PolynomialExp,
    PolynomialGate,
    Scale,
    ShiftExp,
    Softmax,
    Table,
)
from hwsim.spec.sections import Approximation, Nonlinear, Requantize

INPUT_BITS = 16
MASKED = -(1 << (INPUT_BITS - 1))
ACTIVATIONS = ("gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
Function = Callable[[str, Array], Array]
"""The repeatable float functions, from which tables are filled."""

# Kim et al., 2021: exp(p) ≈ a·(p + b)² + c, and erf(x) ≈ 1 − a·(min(x, b) − b)².
_EXP_A, _EXP_B, _EXP_C = 0.3585, 1.353, 0.344
_ERF_A, _ERF_B = 0.2888, 1.769
_GELU_SLOPE = 1.702
# The exponents between which an input's scale is brought: finer would overflow, coarser lose the constants.
_FINEST, _COARSEST = -13, -6
_MOST_LEFT_SHIFT = 32
_LARGEST_MULTIPLIER = 1 << 22


def inputs_of(grid: QuantParams) -> Array:
    """Every input that the grid's format can give, less the zero point."""
    return np.arange(grid.format.low, grid.format.high + 1) - grid.zero_point


def _scale(unit: Nonlinear, ratio: float) -> Scale:
    if not ratio < _LARGEST_MULTIPLIER / 2:
        raise OperandError(f"its output's scale is {ratio:.3g} times finer than the non-linear unit's result")
    multiplier, shift = map(
        int, requantizer_settings(Requantize(multiplier_bits=unit.multiplier_bits), np.array(ratio))
    )
    return Scale(multiplier << max(-shift, 0), max(shift, 0))


def _entering(scale: float) -> tuple[int, float]:
    """The left shift that brings a scale into the polynomials' range, and the scale after it."""
    exponent = math.frexp(scale)[1]
    before = exponent - min(max(exponent, _FINEST), _COARSEST)
    if before > _MOST_LEFT_SHIFT:
        raise OperandError(f"its input's scale of {scale:.3g} is too coarse for the non-linear unit")
    return max(before, -62), math.ldexp(scale, -before)


def _excess(largest: int, bits: int) -> int:
    return max(largest.bit_length() - bits, 0)


def exponential(unit: Nonlinear, scale: float, function: Function) -> Exponential:
    """Program an exponential whose result for 0 has at most `value_bits`. Its scale cancels wherever it is used."""
    if unit.method is Approximation.TABLE:
        inputs = np.arange(1 - (1 << INPUT_BITS), 1)
        exact = function("exp", (inputs * scale).astype(np.float32)).astype(np.float64) * ((1 << unit.value_bits) - 1)
        table = tabulated(unit, int(inputs[0]), exact)
        return table._replace(after=guard_bits(table))
    before, fine = _entering(scale)
    curve: PolynomialExp | ShiftExp
    if unit.method is Approximation.IVIT:
        curve = ShiftExp(before, math.ceil(1 / fine), 0)
    else:
        curve = PolynomialExp(before, int(LN_2 / fine), int(_EXP_B / fine), int(_EXP_C / (_EXP_A * fine * fine)), 0)
    return curve._replace(after=_excess(unit_of.value(curve, 0), unit.value_bits))


def table_activation(unit: Nonlinear, exact: Array, source: QuantParams, target: QuantParams) -> Activation:
    """`exact` has the real result for each of `inputs_of(source)`."""
    codes = np.clip(exact.astype(np.float64) / target.unit + target.zero_point, target.low, target.high)
    fraction_bits = max(unit.value_bits - target.format.bits, 0)
    table = tabulated(unit, source.format.low - source.zero_point, codes, fraction_bits)
    guard = guard_bits(table, fraction_bits)
    return Activation(table, target.zero_point << guard, False, Scale(1, guard))


def activation(
    unit: Nonlinear, name: str, factor: float, source: QuantParams, target: QuantParams, function: Function
) -> Activation:
    """`factor` times one of `ACTIVATIONS`."""
    if unit.method is Approximation.TABLE:
        exact = function(name, (inputs_of(source) * source.unit).astype(np.float32))
        return table_activation(unit, exact.astype(np.float64) * factor, source, target)
    is_gelu, is_gate = name.startswith("gelu"), name not in ("sigmoid", "tanh")
    ratio = factor * (source.unit if is_gate else 1) / target.unit
    if is_gelu and unit.method is Approximation.IBERT:
        before, fine = _entering(source.unit * SQRT_HALF)
        one = int(1 / (_ERF_A * fine * fine))
        gate = PolynomialGate(before, int(_ERF_B / fine), one, _excess(2 * one, unit.value_bits))
        return Activation(gate, 0, True, _scale(unit, math.ldexp(ratio, gate.after) / (2 * one)))
    slope, is_tanh = _GELU_SLOPE if is_gelu else 2 if name == "tanh" else 1, name == "tanh"
    exp = exponential(unit, source.unit * slope, function)
    logistic = Logistic(exp, unit.reciprocal_bits, unit.reciprocal_bits - unit.value_bits)
    half = 1 << (unit.value_bits - 1)
    return Activation(logistic, half * is_tanh, is_gate, _scale(unit, ratio / (half if is_tanh else 2 * half)))


def softmax(unit: Nonlinear, source: QuantParams, target: QuantParams, has_mask: bool, function: Function) -> Softmax:
    scale = _scale(unit, math.ldexp(1 / target.unit, -unit.reciprocal_bits))
    return Softmax(exponential(unit, source.unit, function), unit.reciprocal_bits, scale, MASKED if has_mask else None)


def _rsqrt(unit: Nonlinear) -> tuple[Table, int]:
    least, bits = 1 << (MANTISSA_BITS - 2), unit.value_bits + MANTISSA_BITS // 2 - 2
    table = tabulated(unit, least, (1 << bits) / np.sqrt(np.arange(least, 4 * least)))
    return table._replace(after=guard_bits(table)), bits


def norm(
    unit: Nonlinear,
    source: QuantParams,
    target: QuantParams,
    subtracts_mean: bool,
    weight: Array,
    bias: Array,
    epsilon: float,
) -> Norm:
    """`weight` and `bias` have a row's length."""
    count, bits = len(weight), source.format.bits
    # Squares, and ε at their scale, must stay below 2**61.
    drop = max(bits + (count.bit_length() + 1) // 2 - 30, 0)
    in_squares = epsilon * count / source.unit / source.unit
    drop = min(max(drop, (math.frexp(in_squares)[1] - 58) // 2), 62)
    # Wider inputs have a larger root, so their reciprocal keeps more bits until it has been used.
    after = max(bits - drop - INPUT_BITS, 0)
    ratios = np.ldexp(weight.astype(np.float64) * math.sqrt(count) / target.unit, 1 - unit.reciprocal_bits)
    offsets = np.clip(bias.astype(np.float64) / target.unit, -(2.0**40), 2.0**40)
    shift = min(_scale(unit, float(np.abs(ratios).max()) or 1.0).shift, 60 - math.frexp(np.abs(offsets).max() + 1)[1])
    multipliers, constants = (tuple(np.rint(np.ldexp(x, shift)).astype(np.int64).tolist()) for x in (ratios, offsets))
    rsqrt, rsqrt_bits = _rsqrt(unit) if unit.method is Approximation.TABLE else (None, 0)
    return Norm(
        -drop,
        subtracts_mean,
        min(round(math.ldexp(in_squares, -2 * drop)), 1 << 60),
        unit.reciprocal_bits - 1 + after,
        rsqrt,
        rsqrt_bits,
        after,
        multipliers,
        constants,
        shift,
    )


def tabulated(unit: Nonlinear, least: int, exact: Array, fraction_bits: int = 0) -> Table:
    """`exact` has a result for each input from `least` on. An interpolated table keeps `fraction_bits` more bits.

    If there are more inputs than entries, the table leaves out the ends where the rounded result no longer changes.
    """
    first, last, whole = 0, len(exact) - 1, np.rint(exact)
    if len(exact) > unit.entries:
        changes = np.flatnonzero(np.diff(whole))
        first, last = (int(changes[0]), int(changes[-1]) + 1) if len(changes) else (0, 0)
    span = last - first
    interpolates = unit.interpolate and span >= unit.entries
    shift = next(s for s in range(64) if (span >> s) + 1 + interpolates <= unit.entries)
    short = -span % (1 << shift)
    if interpolates and short <= first and (span + short >> shift) + 2 <= unit.entries:
        first -= short  # With a knot on the last input, no entry lies beyond the results' range.
    starts = np.arange(first, last + 1, 1 << shift)
    if interpolates:
        slope = (exact[last] - exact[starts[-1]]) / max(last - starts[-1], 1)
        beyond = exact[starts[-1]] + slope * (1 << shift)
        beyond = np.clip(beyond, exact.min(), exact.max()) if short == 1 else beyond
        entries = np.ldexp(np.append(exact[starts], beyond), fraction_bits)
    else:
        ends = np.minimum(starts + (1 << shift) - 1, last)
        entries = (exact[(starts + ends) // 2] + exact[(starts + ends + 1) // 2]) / 2
        # The outer entries also serve all the inputs that were left out.
        entries[0] = whole[first] if first else entries[0]
        entries[-1] = whole[last] if last < len(exact) - 1 else entries[-1]
    words = tuple(np.rint(entries).astype(np.int64).tolist())
    return Table(least + first, least + last, shift, interpolates, words, 0)


def guard_bits(table: Table, fraction_bits: int = 0) -> int:
    """The bits that a table's results have below the unit of what it was filled from."""
    return table.shift + fraction_bits if table.interpolates else 0

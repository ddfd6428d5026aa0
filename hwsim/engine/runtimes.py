"""The float32 steps of software runtimes, on arrays. numpy's float32 operations are IEEE 754's on any CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.threads import over_rows
from hwsim.engine.kernels import output
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.rescaling import RowView
from hwsim.errors import OperandError
from hwsim.spec.sections import MAX_LEFT_SHIFT, Division, Elementwise

# Within this range of scales, no step on 32-bit codes overflows float32.
_LEAST_SCALE, _MOST_SCALE = 2.0**-60, 2.0**30


class ScaledCodes(NamedTuple):
    """Codes that stand for (x − zero_point)·unit."""

    x: Array
    zero_point: int
    unit: float


def single(scale: float) -> np.float32:
    if not _LEAST_SCALE <= scale <= _MOST_SCALE:
        raise OperandError(f"a scale of {scale:.6g} is outside 2**-60 to 2**30, which float32 steps need")
    return np.float32(scale)


def reciprocal(scale: float) -> np.float32:
    return np.float32(1) / single(scale)


def divided(division: Division, x: Array, scale: Array | float) -> Array:
    """x / scale, as float64."""
    if division is Division.FLOAT64:
        return np.asarray(x.astype(np.float64) / scale)
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        x, scale = x.astype(np.float32), np.asarray(scale, np.float32)
        quotient = x * (np.float32(1) / scale) if division is Division.RECIPROCAL else x / scale
    if not np.isfinite(quotient).all():
        raise OperandError(f"float32 overflows in dividing by a scale of {scale.min():.6g}; see requantize.division")
    return np.asarray(quotient, np.float64)


def product_scale(division: Division, left: float, right: Array) -> Array:
    """An accumulator's scale, from those of its operands."""
    if division is Division.FLOAT64:
        return np.asarray(left * right)
    return np.asarray(np.float32(left) * right.astype(np.float32), np.float64)


def multiply_add(x: Array, factor: np.float32 | float, addend: Array | np.float32 | float) -> Array:
    """f32(f32(x)·f32(factor) + addend), rounded once. The addend may be float64, and broadcasts against x."""
    addend = np.asarray(addend)
    rows, source, out = RowView.of(x, addend), flat(x), np.empty(x.size, np.float32)
    addends, by = rows.spread(addend, np.float64), float(np.float32(factor))
    over_rows(
        lambda first, end: output.add_to_product(first, end, rows.cols, source, by, addends, rows.stride, out),
        rows.count,
        rows.cols,
    )
    return out.reshape(x.shape)


def dequantized_sum(terms: Sequence[ScaledCodes]) -> Array:
    parts = [multiply_add(t.x, single(t.unit), -np.float32(t.zero_point) * single(t.unit)) for t in terms]
    return np.asarray(sum(parts[1:], parts[0]))


def fused_sum(terms: Sequence[ScaledCodes], grid: QuantParams) -> Array:
    """Sum the terms and the output's zero point by fused multiply-adds, the last term first."""
    ratios = [single(term.unit) / single(grid.unit) for term in terms]
    pairs, zeros = list(zip(terms, ratios, strict=True))[::-1], np.zeros(1, np.float32)
    for term, ratio in pairs:
        zeros = multiply_add(np.array([term.zero_point], np.float32), ratio, zeros)
    total = np.asarray(np.float32(grid.zero_point) - zeros[0])
    for term, ratio in pairs:
        total = multiply_add(term.x, ratio, total)
    return total


def ratio_multipliers(unit: Elementwise, terms: Sequence[ScaledCodes], grid: QuantParams) -> tuple[Array, Array]:
    """Integer multipliers for float32 ratios, with ties to even, and the shift that they share."""
    ratios = np.array([single(term.unit) / single(grid.unit) for term in terms], np.float64)
    shift = min(unit.multiplier_bits - 1 - int(np.frexp(ratios.max())[1]), 62)
    if shift < -MAX_LEFT_SHIFT:
        bits = unit.multiplier_bits
        raise OperandError(f"a scale of {ratios.max():.6g} is too large for elementwise.multiplier_bits: {bits}")
    return np.rint(np.ldexp(ratios, shift)).astype(np.int64), np.array(shift)

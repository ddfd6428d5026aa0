"""The accumulator width that no input can overflow."""

from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Overflow
from hwsim.arith.rounding import shift_to_even, signed_range, signed_width
from hwsim.formats.spans import span_of
from hwsim.spec import Spec, stages
from hwsim.spec.sections import BiasPosition, ZeroPoints


class ColumnSums(NamedTuple):
    """The sums of each weight column's positive and negative magnitudes, as the multipliers see them."""

    positive: Array
    negative: Array
    zero_point: Array
    """What is still in the operand, to be folded into the bias."""
    depth: int

    @classmethod
    def of(cls, spec: Spec, b: Array, zero_point: Array, axis: int | tuple[int, ...]) -> "ColumnSums":
        if spec.zero_points is ZeroPoints.SUBTRACT and zero_point.any():
            b, zero_point = b - zero_point, np.zeros_like(zero_point)
        positive, negative = (half(b, 0).sum(axis, np.int64, keepdims=True) for half in (np.maximum, np.minimum))
        return cls(positive, -negative, zero_point, int(np.prod(np.take(b.shape, axis))))

    @classmethod
    def worst(cls, spec: Spec, zero_points: Array, depth: int) -> "ColumnSums":
        """The worst case for an operand that changes with the input: columns filled with either end of its format."""
        fmt = span_of(spec.weights.number_format)
        one = cls.of(spec, np.array([fmt.low, fmt.high]).reshape(2, 1, 1), zero_points.reshape(1, 1, -1), 1)
        return cls(one.positive * depth, one.negative * depth, one.zero_point, depth)


def proven_bits(spec: Spec, columns: ColumnSums, a_zero: Array, start: Array, bias: Array) -> int:
    """Inputs in [lo, hi] keep every running sum within [lo·W⁺ − hi·W⁻, hi·W⁺ − lo·W⁻], plus the bias."""
    fmt, point, depth = span_of(spec.inputs.number_format), spec.fraction_bits, columns.depth
    # Python integers from here on: wide formats pass 64 bits.
    positive, negative, b_zero, a_zero, start, bias = (
        np.atleast_1d(x).astype(object) for x in (*columns[:3], a_zero, start, bias)
    )
    subtracted, folded = (a_zero, 0 * a_zero) if spec.zero_points is ZeroPoints.SUBTRACT else (0, a_zero)
    lo, hi = fmt.low - subtracted, fmt.high - subtracted
    least, most = lo * positive - hi * negative, hi * positive - lo * negative
    if (table := stages.product_table(spec)) is not None:
        least, most = (0 * least + depth * int(end) for end in (table.min(initial=0), table.max(initial=0)))

    levels = ((spec.product, point.product), (spec.partial, point.partial), (spec.accumulator, point.accumulator))
    before = point.exact_product
    for level, after in levels:
        if after < before:  # Each rounding moves a sum by less than 1.
            least, most = (least >> (before - after)) - depth, (most >> (before - after)) + depth
        else:
            least, most = least << (after - before), most << (after - before)
        before = after
        if level is not spec.accumulator and level.bits and level.overflow is Overflow.WRAP:
            terms = 1 if level is spec.product else min(spec.partial_terms or depth, depth)
            if table is not None or _may_wrap(
                spec, level.bits, terms, after, int(np.max(np.maximum(-lo, hi), initial=0))
            ):
                least, most = least - most, most - least  # Wrapping can turn any term's sign.

    constant = -folded * (positive - negative - depth * b_zero)
    corrections = [constant - b_zero * depth * end for end in (fmt.low, fmt.high)]
    shift, limits = point.exact_product - point.bias, signed_range(spec.bias.bits)
    low_bias, high_bias = (
        np.clip(bias + shift_to_even(pick(*corrections), shift), *limits) for pick in (np.minimum, np.maximum)
    )
    if spec.bias.position is BiasPosition.FIRST:
        least, most = least + low_bias, most + high_bias
    elif spec.bias.position is BiasPosition.LAST:
        least, most = least + np.minimum(low_bias, 0), most + np.maximum(high_bias, 0)
    return signed_width(np.min(least + start, initial=0), np.max(most + start, initial=0))


def _may_wrap(spec: Spec, bits: int, terms: int, fraction_bits: int, a_most: int) -> bool:
    fmt, point = span_of(spec.weights.number_format), spec.fraction_bits
    b_most = fmt.high - fmt.low if spec.zero_points is ZeroPoints.SUBTRACT else fmt.most
    one = -(-a_most * b_most >> spec.product.drop_bits)
    shift = point.product - fraction_bits
    one = -(-one >> shift) if shift > 0 else one << -shift
    return one * terms >= 1 << (bits - 1)

"""Proving what float lanes can hold: from the formats, and where those say too little, from the numbers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.modes import Rounding
from hwsim.datapaths.floating import accumulate, trees
from hwsim.datapaths.floating.operands import FloatOperand
from hwsim.formats import BlockFormat
from hwsim.formats.spans import Span, span_of
from hwsim.spec import Spec
from hwsim.spec.sections import Addend
from hwsim.spec.stages import Register, scale_span, scales_in_fused_unit

# Far enough inside float64's range that no product, nor what rounding takes from one, leaves it.
MOST_EXPONENT = 850
_LEAST_DEPTH_TO_PROVE = 64


class Extent(NamedTuple):
    """The least and the largest magnitude of some numbers, leaving out zeros, infinities and NaNs."""

    least: float
    largest: float
    is_finite: bool

    @classmethod
    def of(cls, x: Array) -> "Extent":
        patterns = flat(x.ravel("K")).view(f"i{x.itemsize}")
        ends = accumulate.extent(patterns, np.array([np.inf], x.dtype).view(patterns.dtype))
        least, largest = np.array(ends[:2], patterns.dtype).view(x.dtype).tolist()
        return cls(least if largest else 1.0, largest or 1.0, ends[1] == ends[2])

    @property
    def exponent(self) -> int:
        """How many binades from 1 they reach."""
        return max(abs(math.frexp(end)[1]) for end in self[:2])

    def narrowed(self, span: Span) -> Span:
        """The part of a format's span that these numbers use."""
        point = min(span.fraction_bits, span.precision - math.frexp(self.least)[1])
        most = 1 << max(math.frexp(self.largest)[1] + point, 0)
        return Span(-most, most, point, span.precision)


def reach(span: Span) -> int:
    """How many binades from 1 a span's values reach."""
    return max(abs(span.fraction_bits), abs(span.most.bit_length() - span.fraction_bits))


def _scaled_span(x: FloatOperand) -> Span | None:
    """The bits of one block once its scale has been multiplied in, but for a power of two. None if unknown."""
    fmt, span = x.tensor.format, x.span
    if x.block is None:
        return span
    if not isinstance(fmt, BlockFormat) or x.port.flush_subnormals or not x.tensor.scale.all():
        return None
    scale = span_of(fmt.scale)
    extra = scale.precision * (scale.precision > 1)
    return Span(span.low << extra, span.high << extra, span.fraction_bits + scale.fraction_bits, span.precision + extra)


def _fits_float32(span: Span) -> bool:
    return span.precision <= 24 and span.fraction_bits <= 149 and span.most.bit_length() - span.fraction_bits <= 128


def _has_plain_products(spec: Spec) -> bool:
    return spec.fused.alignment_bits is None and not (spec.tree.format or spec.product.multiplier)


def operand_form(spec: Spec, a: FloatOperand, b: FloatOperand, terms: int) -> tuple[type, bool]:
    """The type that holds both operands, and whether their block scales can be multiplied in beforehand."""
    a_span, b_span = _scaled_span(a), _scaled_span(b)
    is_narrow = _fits_float32(a.span) and _fits_float32(b.span)
    is_exact = _has_plain_products(spec) and not spec.product.format and spec.partial.bits is None
    if (
        not (is_exact and (a.block or b.block) and a_span and b_span)
        or (a_span.most * b_span.most * terms).bit_length() > 53
    ):
        return np.float32 if is_narrow or spec.product.multiplier else np.float64, False
    for x, span in ((a, a_span), (b, b_span)):
        largest = Extent.of(x.tensor.scale).largest * math.ldexp(x.span.most, -x.span.fraction_bits)
        is_narrow = is_narrow and span.precision <= 24 and span.fraction_bits <= 149 and largest < 2.0**127
    return np.float32 if is_narrow else np.float64, True


class TreeMethod(NamedTuple):
    number: int
    offset: float = 0.0
    lanes: np.dtype = np.dtype(np.float64)
    is_in_range: bool = False


def method_for(
    spec: Spec,
    a: FloatOperand,
    b: FloatOperand,
    terms: int,
    depth: int,
    is_scaled: bool,
    extents: Sequence[Callable[[], Extent]],
    start: Extent,
) -> TreeMethod | None:
    """The fastest exact way to add a tree's products. Where the formats prove too little, the numbers may."""
    spare = MOST_EXPONENT - sum(Extent.of(x.tensor.scale).exponent for x in (a, b))

    def for_spans(x: Span, y: Span) -> TreeMethod | None:
        if reach(x) + reach(y) > spare or start.exponent > MOST_EXPONENT:
            return None
        if _is_staged(spec):
            return TreeMethod(trees.STAGED)
        if spec.fused.alignment_bits is not None:
            is_single = not (a.block or b.block) and _takes_float32_lanes(spec, a.span, b.span, start)
            return TreeMethod(trees.FUSED, lanes=np.dtype(np.float32 if is_single else np.float64))
        if not _has_plain_products(spec) or (terms > 1 and (spec.product.format or rounds_down(spec))):
            return TreeMethod(trees.ROUNDED if spec.tree.format else trees.CHECKED)
        bits = (x.most * y.most * terms).bit_length()
        if is_scaled or bits <= 53 or (terms == 1 and x.precision + y.precision <= 53):
            return TreeMethod(trees.SHORT)
        if bits + terms.bit_length() <= 103 and not spec.product.format and spec.tree.size + terms > 2:
            return TreeMethod(trees.SPLIT, math.ldexp(3, bits - x.fraction_bits - y.fraction_bits))
        return TreeMethod(trees.CHECKED)

    if spec.product.multiplier:
        return for_spans(
            spec.product.multiplier.table(spec.inputs.number_format, spec.weights.number_format)[1], Span(0, 1, 0, 1)
        )
    if _is_float32_throughout(spec, a, b) and _stays_in_range(spec, extents[0](), extents[1](), start, depth):
        return TreeMethod(trees.NATIVE, lanes=np.dtype(np.float32))
    method = for_spans(a.span, b.span)
    if method and method.number == trees.SHORT and depth >= _LEAST_DEPTH_TO_PROVE:
        return method._replace(is_in_range=_stays_in_range(spec, extents[0](), extents[1](), start, depth))
    if is_scaled or (method and method.number in (trees.SHORT, trees.FUSED, trees.STAGED, trees.ROUNDED)):
        return method
    return for_spans(extents[0]().narrowed(a.span), extents[1]().narrowed(b.span))


def rounds_down(spec: Spec) -> bool:
    """Whether products that cancel in an exact tree give −0."""
    register = spec.registers.partial or spec.registers.accumulator
    return spec.tree.signed_zero and register.rounding is Rounding.FLOOR and register.mantissa_bits is not None


def _is_staged(spec: Spec) -> bool:
    unit = spec.fused
    has_stages = unit.group_size or unit.product_overflow or unit.addend is Addend.LATE or scales_in_fused_unit(spec)
    return unit.takes_register and bool(has_stages)


def _is_float32_throughout(spec: Spec, a: FloatOperand, b: FloatOperand) -> bool:
    """Whether the processor's float32 operations give every sum, so long as none is subnormal or overflows."""

    def is_float32(register: Register) -> bool:
        has_range = register.least_normal == 2.0**-126 and register.largest < 2.0**128 and register.has_negative_zero
        return has_range and register.mantissa_bits == 23 and register.rounding is Rounding.NEAREST_EVEN

    if spec.fused.alignment_bits is not None or spec.partial.bits or a.block or b.block:
        return False
    has_exact_products = _fits_float32(a.span) and _fits_float32(b.span) and a.span.precision + b.span.precision <= 24
    is_short = spec.tree.size <= (4 if spec.tree.format else 1)
    return has_exact_products and is_short and all(map(is_float32, filter(None, spec.registers)))


def _stays_in_range(spec: Spec, a: Extent, b: Extent, start: Extent, depth: int) -> bool:
    """Every sum is a multiple of the least last place, and rounding to the nearest at most doubles an addend."""
    register = spec.registers.partial or spec.registers.accumulator
    lengths = [
        span_of(port.number_format).precision + scale_span(port).precision for port in (spec.inputs, spec.weights)
    ]
    last_place = min(math.ldexp(a.least * b.least, -sum(lengths)), math.ldexp(start.least, -53))
    is_finite = a.is_finite and b.is_finite and start.is_finite
    return (
        is_finite
        and last_place >= register.least_normal
        and 2 * depth * a.largest * b.largest + start.largest < register.largest
    )


def _takes_float32_lanes(spec: Spec, a: Span, b: Span, start: Extent) -> bool:
    """A fused unit whose every step is exact in float32."""
    fused, registers = spec.fused, spec.registers
    if fused.alignment_bits is None or fused.addend is Addend.LATE or start.exponent > 60:
        return False
    for register in filter(None, registers):
        is_float32_or_less = 0 < (register.mantissa_bits or 0) <= 23 and register.least_normal >= 2.0**-126
        if not is_float32_or_less or register.largest >= 2.0**128 or register.random_bits:
            return False
    last = registers.accumulator
    adds_once = (last.mantissa_bits or 0) <= 21 or (last.mantissa_bits == 23 and last.rounding is Rounding.NEAREST_EVEN)
    is_short = fused.alignment_bits + 2 + (spec.tree.size + 1).bit_length() <= 24 and a.precision + b.precision <= 24
    return is_short and reach(a) + reach(b) <= 40 and (registers.partial is None or adds_once)

"""What a datapath's settings come to: which kind it is, where its binary points lie, and what each register holds."""

import math
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.modes import Overflow, Rounding
from hwsim.formats import BlockFormat, FloatFormat, Format, IntegerFormat, PositFormat
from hwsim.formats.base import MAX_TABLE_BITS
from hwsim.formats.spans import Span, element_of, least_normal, span_of, working_magnitude
from hwsim.spec.sections import (
    EXACT,
    Average,
    BiasMethod,
    BiasPosition,
    LayerSettings,
    Operands,
    RequantizeMethod,
    Rescale,
    Sum,
    Tininess,
)

MAX_DEPTH_BITS = 24
# Together with 33-bit operands and any K, this keeps every sum inside the widest integer kernel's 128 bits.
MAX_GUARD_BITS = 24
# Scales by group are any float64 numbers within float32's range.
_GROUP_SCALES = Span(0, 1 << (128 + 202), 202, 53)


class FractionBits(NamedTuple):
    """Where the binary point lies at each fixed-point stage. A negative count means that low bits were dropped."""

    exact_product: int
    product: int
    partial: int
    accumulator: int
    bias: int


class Register(NamedTuple):
    """A stage that rounds. Without a `format`, it is fixed point."""

    rounding: Rounding
    overflow: Overflow
    format: Format | None = None
    mantissa_bits: int | None = None
    """This field and the next four are set for an ordinary float: one with a sign, a zero and subnormals."""
    least_normal: float = 0.0
    largest: float = 0.0
    overflowed: float = 0.0
    """The magnitude that overflow gives: infinity, NaN or the largest."""
    has_negative_zero: bool = True
    flushes: bool = False
    random_bits: int = 0
    bits: int = 0
    fraction_bits: int = 0
    rounds_unbounded: bool = False
    """Whether it rounds as if the exponent had no lower limit, before it flushes."""
    always_overflows: bool = False
    """Whether overflow gives `overflowed` even in a mode that IEEE 754 stops at the largest value."""


class Registers(NamedTuple):
    product: Register | None
    tree: Register | None
    partial: Register | None
    accumulator: Register


def product_span(spec: LayerSettings) -> Span:
    """Return the span of the multipliers' results, on a datapath that subtracts zero points."""
    formats = spec.inputs.number_format, spec.weights.number_format
    if spec.product.format is not None:
        return span_of(spec.product.format.meaning)
    if spec.product.multiplier is not None:
        return spec.product.multiplier.table(*formats)[1]
    a, b = map(span_of, formats)
    most = math.prod(
        s.high - s.low if isinstance(f, IntegerFormat) else s.most for s, f in zip((a, b), formats, strict=True)
    )
    return Span(-most, most, a.fraction_bits + b.fraction_bits, a.precision + b.precision)


def product_table(spec: LayerSettings) -> Array | None:
    """On the integer datapath: the multiplier's products in the unit of exact ones, or None if it is exact."""
    if spec.product.multiplier is None:
        return None
    table = spec.product.multiplier.table(spec.inputs.number_format, spec.weights.number_format)[0]
    return np.ldexp(table, fraction_bits(spec).exact_product).astype(np.int64)


def scale_span(port: Operands) -> Span:
    """Return the span of the scales that are applied inside the sum."""
    if isinstance(fmt := port.number_format, BlockFormat):
        return span_of(fmt.scale)
    return Span(1, 1, 0, 1) if port.block_size is None else _GROUP_SCALES


def exact_width(spec: LayerSettings, terms: int = 1 << MAX_DEPTH_BITS) -> tuple[int, int]:
    """(bits, fraction bits) of a register that holds any sum of so many products, block scales included."""
    spans = [product_span(spec), *([span_of(spec.tree.format.meaning)] if spec.tree.format else [])]
    spans = [span_of(spec.partial.format.meaning)] if spec.partial.format else spans
    point = max(span.fraction_bits for span in spans)
    most = max(span.most << (point - span.fraction_bits) for span in spans)
    if spec.partial.format is None and spec.partial.fraction_bits is not None:
        most, point = (most + 1) << max(spec.partial.fraction_bits - point, 0), max(spec.partial.fraction_bits, point)
    for scales in map(scale_span, (spec.inputs, spec.weights)):
        most, point = most * scales.most, point + scales.fraction_bits
    return 1 + max(most * terms, 1).bit_length(), point


def has_blocks(spec: LayerSettings) -> bool:
    return spec.inputs.block_size is not None or spec.weights.block_size is not None


def scales_in_fused_unit(spec: LayerSettings) -> bool:
    """Whether block scales act before the alignment. They must, where the accumulator is aligned too."""
    return has_blocks(spec) and spec.fused.takes_register and spec.partial.bits is None


def least_scale(port: Operands) -> float:
    """Return the least normal block scale, or 0 if the scales have no subnormals."""
    return least_normal(port.number_format.scale) if isinstance(port.number_format, BlockFormat) else 0.0


def has_integer_operands(spec: LayerSettings) -> bool:
    return all(isinstance(port.number_format, IntegerFormat) for port in (spec.inputs, spec.weights))


def has_product_register(spec: LayerSettings) -> bool:
    return is_integer(spec) or spec.product.format is not None


def takes_every_pattern(spec: LayerSettings, side: str) -> bool:
    """Whether the multipliers can take any bits at this port. Integer ones take the weight that `narrow` leaves out."""
    fmt = element_of(getattr(spec, side).number_format)
    if isinstance(fmt, IntegerFormat):
        return not fmt.narrow or (side == "weights" and is_integer(spec))
    return fmt.bits > MAX_TABLE_BITS or bool(fmt.is_code(np.arange(1 << fmt.bits)).all())


def is_integer(spec: LayerSettings) -> bool:
    """Whether every stage is fixed point, and narrow enough for integer multipliers and 64-bit registers."""
    floats = (spec.product.format, spec.tree.format, spec.partial.format, spec.fused.alignment_bits)
    if any(x is not None for x in floats) or spec.accumulator.format not in (None, EXACT) or has_blocks(spec):
        return False
    a, b = span_of(spec.inputs.number_format), span_of(spec.weights.number_format)
    if spec.product.multiplier is not None:
        table, span = spec.product.multiplier.table(spec.inputs.number_format, spec.weights.number_format)
        spare = a.fraction_bits + b.fraction_bits - span.fraction_bits
        if not has_integer_operands(spec) or spare < 0 or span.most << spare >= 1 << 62 or not np.isfinite(table).all():
            return False
    if has_integer_operands(spec) and spec.accumulator.format is None:
        return True
    fits = max(a.most, b.most) < 1 << 32 and max(spec.accumulator.bits, spec.partial.bits or 0) <= 64
    return fits and misplaced_point(spec) is None


def float32_settings(spec: LayerSettings) -> list[str]:
    """List the settings that put a float step between one tensor of codes and the next on an integer datapath."""
    if not is_integer(spec):
        return []
    unit, averages = spec.elementwise, (Average.MULTIPLIER, Average.TFLITE_MEAN, Average.TFLITE_POOL)
    settings = (
        ("requantize.method", spec.requantize.method, (RequantizeMethod.MULTIPLIER,)),
        ("bias.method", spec.bias.method, (BiasMethod.INTEGER,)),
        ("elementwise.add", unit.add, (Sum.MULTIPLIER, Sum.FLOAT32_RATIOS, Sum.TFLITE)),
        ("elementwise.rescale", unit.rescale, (Rescale.MULTIPLIER, Rescale.TFLITE)),
        ("elementwise.average", unit.average, averages),
        ("elementwise.window_average", unit.window_average, averages),
    )
    return [f"{key}: {value}" for key, value, in_integers in settings if value not in in_integers]


def misplaced_point(spec: LayerSettings) -> str | None:
    """Why the integer kernels cannot take these fraction bits."""
    points = fraction_bits(spec)
    for level, before in (("partial", points.product), ("accumulator", points.partial)):
        low, high = points.exact_product - 62, min(before, points.exact_product) + MAX_GUARD_BITS
        if not low <= getattr(points, level) <= high:
            return f"{level}.fraction_bits must be from {low} to {high} with these operands"
    return None


def fraction_bits(spec: LayerSettings) -> FractionBits:
    exact = span_of(spec.inputs.number_format).fraction_bits + span_of(spec.weights.number_format).fraction_bits
    if spec.product.format:
        exact = product_span(spec).fraction_bits
    elif spec.product.multiplier:
        exact = max(exact, product_span(spec).fraction_bits)
    product = exact - spec.product.drop_bits
    partial, accumulator = spec.partial.fraction_bits, spec.accumulator.fraction_bits
    if partial is None:
        partial = product
        if spec.partial.bits and not spec.partial.format:
            partial = min(product, _room(spec, spec.partial.bits, False))
    if spec.accumulator.format == EXACT:
        accumulator = exact_width(spec)[1]
    elif accumulator is None:
        scaled = partial + scale_span(spec.inputs).fraction_bits + scale_span(spec.weights).fraction_bits
        accumulator = min(scaled, _room(spec, spec.accumulator.bits, True))
    after_readout = spec.requantize.readout_shift if spec.bias.position is BiasPosition.OUTPUT else 0
    return FractionBits(exact, product, partial, accumulator, accumulator - after_readout)


def _room(spec: LayerSettings, bits: int, is_scaled: bool) -> int:
    """The fraction bits that are left beside the largest usual product and a few bits for sums of them."""
    points = (span_of(port.number_format).fraction_bits for port in (spec.inputs, spec.weights))
    has_whole_products = has_integer_operands(spec) and product_span(spec).fraction_bits <= sum(points)
    if has_whole_products and not (is_scaled and has_blocks(spec)):
        return 1 << 16

    def magnitude(port: Operands) -> float:
        fmt = port.number_format
        if isinstance(fmt, BlockFormat):
            return working_magnitude(fmt) if is_scaled else fmt.full_scale
        return working_magnitude(None if is_scaled and port.block_size else fmt)

    product_bits = sum(math.frexp(magnitude(port))[1] for port in (spec.inputs, spec.weights))
    return bits - 1 - product_bits - min(bits // 4, 8)


def registers(spec: LayerSettings) -> Registers:
    fused = None if spec.fused.alignment_bits is None else "accumulator" if spec.partial.bits is None else "partial"

    def resolved(stage: str) -> Register | None:
        level = getattr(spec, stage)
        rounding, random_bits = level.rounding or Rounding.NEAREST_EVEN, getattr(level, "random_bits", 0)
        if level.format in (None, EXACT):
            if stage in ("product", "tree") or level.bits is None:
                return None
            point = getattr(fraction_bits(spec), stage)
            return Register(rounding, level.overflow, bits=level.bits, fraction_bits=point)
        fmt = level.format.meaning
        if fmt.float_fields is None:
            return Register(rounding, level.overflow, fmt)
        mantissa_bits = fmt.mantissa_bits
        if stage == fused and (spec.fused.result_bits or mantissa_bits) <= mantissa_bits:
            mantissa_bits = spec.fused.result_bits or mantissa_bits
            rounding = level.rounding or spec.fused.result_rounding
        fraction, exponent = math.frexp(fmt.max_value)
        largest = math.ldexp(math.floor(math.ldexp(fraction, mantissa_bits + 1)), exponent - mantissa_bits - 1)
        special = math.inf if fmt.infinity_codes[0] else math.nan if fmt.nan_codes else largest
        return Register(
            rounding,
            level.overflow,
            fmt,
            mantissa_bits,
            least_normal(fmt),
            largest,
            largest if level.overflow is Overflow.SATURATE else special,
            fmt.has_negative_zero and (stage != fused or spec.fused.negative_zero),
            level.flush_subnormals,
            random_bits if rounding is Rounding.STOCHASTIC else 0,
            rounds_unbounded=level.flush_subnormals and getattr(level, "tininess", None) is Tininess.AFTER_ROUNDING,
            always_overflows=stage == fused and spec.fused.always_to_infinity,
        )

    accumulator = resolved("accumulator")
    assert accumulator is not None
    return Registers(resolved("product"), resolved("tree"), resolved("partial"), accumulator)


def has_known_rounding(fmt: Format) -> bool:
    return not fmt.has_own_encode and (fmt.bits <= 16 or isinstance(fmt, FloatFormat | PositFormat))

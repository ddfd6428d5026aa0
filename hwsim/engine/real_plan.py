"""Proving what float lanes can hold, and describing a datapath on real numbers to its kernel."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.modes import Overflow, Rounding
from hwsim.engine.ports import Reals
from hwsim.formats import BlockFormat, lookup
from hwsim.formats.spans import Span, least_normal, span_of
from hwsim.kernels import real, real_registers, trees
from hwsim.kernels.real_registers import ABSENT, FIXED, FLOAT, TABLE
from hwsim.spec import Spec
from hwsim.spec.sections import EXACT, Addend
from hwsim.spec.stages import Register, scale_span

# Far enough inside float64's range that no product, nor what rounding takes from one, leaves it.
MOST_EXPONENT = 850
_LEAST_DEPTH_TO_PROVE = 64
_STAGES = ("product", "tree", "partial", "accumulator")


class Extent(NamedTuple):
    """The least and the largest magnitude of some numbers, leaving out zeros, infinities and NaNs."""

    least: float
    largest: float
    is_finite: bool

    @classmethod
    def of(cls, x: Array) -> "Extent":
        patterns = flat(x.ravel("K")).view(f"i{x.itemsize}")
        ends = real.extent(patterns, np.array([np.inf], x.dtype).view(patterns.dtype))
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


def slow_reason(spec: Spec) -> str | None:
    """Why only the reference can run this spec, whatever the operands."""
    if spec.is_integer:
        return None
    for stage, register in zip(_STAGES, spec.registers, strict=True):
        if register is None:
            continue
        fmt = register.format
        if fmt is None:
            if abs(register.fraction_bits) > MOST_EXPONENT and spec.accumulator.format != EXACT:
                return f"{stage}.fraction_bits lies beyond float64's range"
        elif reach(span_of(fmt)) > MOST_EXPONENT:
            return f"{stage}.format, {fmt}, reaches the ends of float64's range"
        elif register.mantissa_bits is None and (fmt.bits > 16 or span_of(fmt).precision > 40):
            return f"{stage}.format, {fmt}, is no ordinary float and has too many codes or too long values for a table"
    lengths = (span_of(port.number_format).precision for port in (spec.inputs, spec.weights))
    if spec.fused.alignment_bits is not None and sum(lengths) > 53:
        return "the fused unit's products have more than 53 bits"
    return None


def slow_path_warning(spec: Spec) -> str | None:
    reason = slow_reason(spec)
    return reason and f"{reason}, so only the slow reference can run it"


def order_of(spec: Spec, slots: Array, blocks: Array | None) -> real.Order:
    """`blocks` has a row for each kind of block, with each product's number in it."""
    depth, has_partial = len(slots), spec.partial.bits is not None
    is_exact_tree = spec.tree.format is None and spec.fused.alignment_bits is None
    new_block = np.arange(depth) == 0
    if blocks is not None:
        new_block[1:] = (blocks[:, 1:] != blocks[:, :-1]).any(axis=0)
        slots_in_block = slots - slots[np.maximum.accumulate(np.where(new_block, np.arange(depth), 0))]
    else:
        slots_in_block = slots
    if is_exact_tree and not has_partial and (blocks is not None or spec.accumulator.format == EXACT):
        new_sum = new_tree = new_block
    else:
        length = (spec.partial_terms or 1 << 62) if has_partial else spec.tree.size
        new_sum = new_block | (np.diff(slots_in_block // length, prepend=0) != 0)
        new_tree = new_sum | (np.diff(slots_in_block % length // spec.tree.size, prepend=0) != 0)
    ends = np.append(np.flatnonzero(new_tree), depth)
    sums = np.append(np.flatnonzero(new_sum[new_tree]), len(ends) - 1)
    steps = 2 * slots[ends[1:] - 1] + 1 if has_partial else 2 * np.arange(len(ends) - 1)
    return real.Order(flat(ends, np.int64), flat(sums, np.int64), flat(steps, np.int64))


def _scaled_span(x: Reals) -> Span | None:
    """The bits of one block once its scale has been multiplied in, but for a power of two. None if unknown."""
    fmt, span = x.tensor.format, x.span
    if x.block is None:
        return span
    if not isinstance(fmt, BlockFormat) or x.port.flush_subnormals or not x.tensor.scale.all():
        return None
    scale = span_of(fmt.scale)
    extra = scale.precision * (scale.precision > 1)
    return Span(span.low << extra, span.high << extra, span.fraction_bits + scale.fraction_bits, span.precision + extra)


def fits_float32(span: Span) -> bool:
    return span.precision <= 24 and span.fraction_bits <= 149 and span.most.bit_length() - span.fraction_bits <= 128


def _has_plain_products(spec: Spec) -> bool:
    return spec.fused.alignment_bits is None and not (spec.tree.format or spec.product.multiplier)


def operand_form(spec: Spec, a: Reals, b: Reals, terms: int) -> tuple[type, bool]:
    """The type that holds both operands, and whether their block scales can be multiplied in beforehand."""
    a_span, b_span = _scaled_span(a), _scaled_span(b)
    is_narrow = fits_float32(a.span) and fits_float32(b.span)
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


class Method(NamedTuple):
    number: int
    offset: float = 0.0
    lanes: np.dtype = np.dtype(np.float64)
    is_in_range: bool = False


def method_for(
    spec: Spec,
    a: Reals,
    b: Reals,
    terms: int,
    depth: int,
    is_scaled: bool,
    extents: Sequence[Callable[[], Extent]],
    start: Extent,
) -> Method | None:
    """The fastest exact way to add a tree's products. Where the formats prove too little, the numbers may."""
    spare = MOST_EXPONENT - sum(Extent.of(x.tensor.scale).exponent for x in (a, b))

    def for_spans(x: Span, y: Span) -> Method | None:
        if reach(x) + reach(y) > spare or start.exponent > MOST_EXPONENT:
            return None
        if spec.fused.alignment_bits is not None:
            is_single = not (a.block or b.block) and _takes_float32_lanes(spec, a.span, b.span, start)
            return Method(trees.FUSED, lanes=np.dtype(np.float32 if is_single else np.float64))
        if not _has_plain_products(spec) or (spec.product.format and terms > 1):
            return Method(trees.ROUNDED if spec.tree.format else trees.CHECKED)
        bits = (x.most * y.most * terms).bit_length()
        if is_scaled or bits <= 53 or (terms == 1 and x.precision + y.precision <= 53):
            return Method(trees.SHORT)
        if bits + terms.bit_length() <= 103 and not spec.product.format and spec.tree.size + terms > 2:
            return Method(trees.SPLIT, math.ldexp(3, bits - x.fraction_bits - y.fraction_bits))
        return Method(trees.CHECKED)

    if spec.product.multiplier:
        return for_spans(
            spec.product.multiplier.table(spec.inputs.number_format, spec.weights.number_format)[1], Span(0, 1, 0, 1)
        )
    method = for_spans(a.span, b.span)
    if method and method.number == trees.SHORT and depth >= _LEAST_DEPTH_TO_PROVE:
        return method._replace(is_in_range=_stays_in_range(spec, extents[0](), extents[1](), start, depth))
    if is_scaled or (method and method.number in (trees.SHORT, trees.FUSED, trees.ROUNDED)):
        return method
    return for_spans(extents[0]().narrowed(a.span), extents[1]().narrowed(b.span))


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
        if not register.mantissa_bits or register.random_bits or not fits_float32(span_of(register.format)):  # type: ignore[arg-type]
            return False
        if register.least_normal < 2.0**-126:
            return False
    last = registers.accumulator
    adds_once = (last.mantissa_bits or 0) <= 21 or (last.mantissa_bits == 23 and last.rounding is Rounding.NEAREST_EVEN)
    is_short = fused.alignment_bits + 2 + (spec.tree.size + 1).bit_length() <= 24 and a.precision + b.precision <= 24
    return is_short and reach(a) + reach(b) <= 40 and (registers.partial is None or adds_once)


class Registers(NamedTuple):
    """The four stages for the kernel, and the three arrays of `Memory` that those with tables need."""

    stages: tuple[real_registers.Register, ...]
    tables: tuple[Array, Array, Array]

    @classmethod
    def of(cls, spec: Spec) -> "Registers":
        stages, tables, first = [], [(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))], 0
        for number, register in enumerate(spec.registers):
            described = _described(number, register, number == 3 and spec.accumulator.format == EXACT)
            if described.kind == TABLE:
                tables.append(_steps(register))  # type: ignore[arg-type]
                described = described._replace(first_step=first, probes=len(tables[-1][0]).bit_length() - 1)
                first += len(tables[-1][0])
            stages.append(described)
        starts, values, events = (flat(np.concatenate(parts)) for parts in zip(*tables, strict=True))
        return cls(tuple(stages), (starts, values, events))


def _described(stage: int, register: Register | None, is_exact: bool) -> real_registers.Register:
    blank = real_registers.Register(ABSENT, stage, 0, 0, 0.0, 0.0, 0.0, 0, 0, 0, 0, 0, 0)
    if register is None:
        return blank
    blank = blank._replace(rounding=register.rounding.number)
    if register.format is None:
        unit = 0.0 if is_exact else math.ldexp(1, -register.fraction_bits)
        limit = math.ldexp(1, min(register.bits - 1 - register.fraction_bits, 1000))
        return blank._replace(kind=FIXED, least=unit, largest=limit, wraps=int(register.overflow is Overflow.WRAP))
    if register.mantissa_bits is None:
        return blank._replace(kind=TABLE)
    return blank._replace(
        kind=FLOAT,
        mantissa_bits=register.mantissa_bits,
        least=register.least_normal,
        largest=register.largest,
        overflowed=register.overflowed,
        has_negative_zero=int(register.has_negative_zero),
        flushes=int(register.flushes),
        random_bits=register.random_bits,
    )


def _steps(register: Register) -> tuple[Array, Array, Array]:
    """What a register holds, and the event that it counts, as a step function of a float64's bit pattern."""
    fmt = register.format
    assert fmt is not None
    edges = np.unique(np.concatenate([lookup.edges(fmt, False), lookup.edges(fmt, True)]))
    patterns = np.concatenate([edges, edges | np.uint64(1 << 63)])
    x = patterns.view(np.float64)
    is_number, table = ~np.isnan(x), fmt.value_table
    values = np.where(is_number, fmt.decode(fmt.encode(np.where(is_number, x, 0), register.rounding)) + 0.0, np.nan)
    is_over = np.isfinite(x) & ((x < fmt.min_value) | (x > fmt.max_value))
    is_under = (x != 0) & (x > table.max(initial=-np.inf, where=table < 0)) & (x < fmt.least_positive) & ~is_over
    padding = (0, (1 << (len(x) - 1).bit_length()) - len(x))
    starts = (patterns ^ np.uint64(1 << 63)).view(np.int64)
    return (
        np.pad(starts, padding, "edge"),
        np.pad(values, padding, "edge"),
        np.pad(is_over + 2 * (is_under & np.isfinite(x)), padding, "edge"),
    )


def plan_of(spec: Spec, registers: Registers, method: Method, has_blocks: bool, depth: int) -> real.Plan:
    product, adder, partial, accumulator = registers.stages
    fused, is_lone = spec.fused, spec.tree.size == 1 and not (has_blocks and partial.kind == ABSENT)
    unit = trees.Fused(
        math.ldexp(1, fused.alignment_bits or 0),
        fused.rounding.number,
        int(fused.normalize),
        int(fused.addend is Addend.EARLY),
        least_normal(spec.inputs.number_format),
        least_normal(spec.weights.number_format),
        depth,
    )
    return real.Plan(
        trees.Tree(method.number, -0.0 if is_lone else 0.0, method.offset, int(method.is_in_range), product, adder),
        unit,
        partial,
        accumulator,
    )

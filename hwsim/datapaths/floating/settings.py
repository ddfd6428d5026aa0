"""Describing a float datapath to its kernel, or saying why that cannot run it."""

import math
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.modes import Overflow
from hwsim.datapaths.floating import fused, registers, trees
from hwsim.datapaths.floating.chains import ChainSettings
from hwsim.datapaths.floating.proofs import MOST_EXPONENT, TreeMethod, reach, rounds_down
from hwsim.datapaths.floating.registers import ABSENT, FIXED, FLOAT, TABLE
from hwsim.datapaths.floating.trees import SumOrder
from hwsim.formats import lookup
from hwsim.formats.spans import least_normal, span_of
from hwsim.spec import Spec
from hwsim.spec.sections import EXACT, Addend
from hwsim.spec.stages import Register, least_scale, scale_span, scales_in_fused_unit

_STAGES = ("product", "tree", "partial", "accumulator")


def slow_reason(spec: Spec) -> str | None:
    """Why only the reference can run this spec, whatever the operands."""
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
    unit, ports = spec.fused, (spec.inputs, spec.weights)
    if unit.alignment_bits is None:
        return None
    a, b = (span_of(port.number_format) for port in ports)
    scale_bits = sum(scale_span(port).precision for port in ports) * scales_in_fused_unit(spec)
    if a.precision + b.precision + scale_bits > 53:
        return "the fused unit's products have more than 53 bits"
    if unit.group_size and unit.exact_groups:
        bits = (4 * (a.high - a.low) * (b.high - b.low) * spec.tree.size).bit_length()
        if max(bits + scale_bits, bits - a.fraction_bits - b.fraction_bits + unit.alignment_bits) > 53:
            return "the sums of the fused unit's exact groups have more than 53 bits"
    return None


def reordered(spec: Spec, slots: Array) -> tuple[Array | slice, Array]:
    """The values of k in the order in which they are taken, and their slots."""
    if spec.tree.order is None:
        return slice(None), slots
    places = np.argsort(spec.tree.sequence)
    moved = slots - slots % len(places) + places[slots % len(places)]
    return np.argsort(moved), np.sort(moved)


def order_of(spec: Spec, slots: Array, blocks: Array | None) -> SumOrder:
    """`blocks` has a row for each kind of block, with each product's number in it."""
    depth, has_partial = len(slots), spec.partial.bits is not None
    is_exact_tree = spec.tree.format is None and spec.fused.alignment_bits is None
    new_block = np.arange(depth) == 0
    if blocks is not None:
        new_block[1:] = (blocks[:, 1:] != blocks[:, :-1]).any(axis=0)
    new_part = new_block | (np.diff(slots // (spec.fused.group_size or 1 << 62), prepend=0) != 0)
    if is_inside := scales_in_fused_unit(spec):
        blocks, new_block = None, np.arange(depth) == 0
    if blocks is not None:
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
    parts = np.append(np.flatnonzero(new_part | new_tree), depth)
    scaled = parts[:-1] if is_inside else ends[sums[:-1]]
    return SumOrder(*(flat(x, np.int64) for x in (ends, sums, steps, parts, np.searchsorted(parts, ends), scaled)))


class KernelRegisters(NamedTuple):
    """The four stages for the kernel, and the three arrays of `Memory` that those with tables need."""

    stages: tuple[registers.LaneRegister, ...]
    tables: tuple[Array, Array, Array]

    @classmethod
    def of(cls, spec: Spec) -> "KernelRegisters":
        stages, tables, first = [], [(np.empty(0, np.int64), np.empty(0), np.empty(0, np.int64))], 0
        for number, register in enumerate(spec.registers):
            described = _described(number, register, number == 3 and spec.accumulator.format == EXACT)
            if register is not None and described.kind == TABLE:
                tables.append(_steps(register))
                described = described._replace(first_step=first, probes=len(tables[-1][0]).bit_length() - 1)
                first += len(tables[-1][0])
            stages.append(described)
        starts, values, events = (flat(np.concatenate(parts)) for parts in zip(*tables, strict=True))
        return cls(tuple(stages), (starts, values, events))


def _described(stage: int, register: Register | None, is_exact: bool) -> registers.LaneRegister:
    blank = registers.LaneRegister(ABSENT, stage, 0, 0, 0.0, 0.0, 0.0, 0, 0, 0, 0, 0, 0, 0.0, 0)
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
        least_power=register.least_normal / (2 if register.rounds_unbounded else 1),
        always_overflows=int(register.always_overflows),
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


def settings_of(
    spec: Spec, kernel_registers: KernelRegisters, method: TreeMethod, has_blocks: bool, depth: int
) -> ChainSettings:
    product, adder, partial, accumulator = kernel_registers.stages
    has_sign = spec.tree.signed_zero or (spec.tree.size == 1 and not (has_blocks and partial.kind == ABSENT))
    tree = trees.TreeSettings(
        method.number,
        -0.0 if has_sign else 0.0,
        int(rounds_down(spec)),
        method.offset,
        int(method.is_in_range),
        product,
        adder,
    )
    return ChainSettings(tree, _fused_unit(spec, method, depth), partial, accumulator)


def _fused_unit(spec: Spec, method: TreeMethod, depth: int) -> fused.FusedUnit:
    unit, register = spec.fused, spec.registers.partial or spec.registers.accumulator
    floor = 0.0 if unit.exponent_floor is None else math.ldexp(register.least_normal, unit.exponent_floor)
    if method.lanes == np.float32 and floor < 2.0**-100:  # No term is that small there, and its reciprocal overflows.
        floor = 0.0
    grouping = fused.EXACT_GROUPS if unit.exact_groups else fused.ALIGNED_GROUPS
    return fused.FusedUnit(
        math.ldexp(1, unit.alignment_bits or 0),
        unit.rounding.number,
        int(unit.normalize),
        int(unit.addend is Addend.EARLY),
        (least_normal(spec.inputs.number_format), least_normal(spec.weights.number_format)),
        depth,
        floor,
        grouping if unit.group_size else fused.UNGROUPED,
        int(scales_in_fused_unit(spec)),
        (least_scale(spec.inputs), least_scale(spec.weights)),
        register.largest if unit.product_overflow else math.inf,
        math.ldexp(1, unit.sum_bits or 0),
        unit.sum_rounding.number,
        math.inf if unit.max_addend_shift is None else math.ldexp(1, unit.max_addend_shift),
    )

"""Describing a float datapath to its kernel, or saying why that cannot run it."""

import math
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import flat
from hwsim.arith.modes import Overflow
from hwsim.datapaths.floating import registers, trees
from hwsim.datapaths.floating.chains import ChainSettings, SumOrder
from hwsim.datapaths.floating.proofs import MOST_EXPONENT, TreeMethod, reach
from hwsim.datapaths.floating.registers import ABSENT, FIXED, FLOAT, TABLE
from hwsim.formats import lookup
from hwsim.formats.spans import least_normal, span_of
from hwsim.spec import Spec
from hwsim.spec.sections import EXACT, Addend
from hwsim.spec.stages import Register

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
    lengths = (span_of(port.number_format).precision for port in (spec.inputs, spec.weights))
    if spec.fused.alignment_bits is not None and sum(lengths) > 53:
        return "the fused unit's products have more than 53 bits"
    return None


def order_of(spec: Spec, slots: Array, blocks: Array | None) -> SumOrder:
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
    return SumOrder(flat(ends, np.int64), flat(sums, np.int64), flat(steps, np.int64))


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
    blank = registers.LaneRegister(ABSENT, stage, 0, 0, 0.0, 0.0, 0.0, 0, 0, 0, 0, 0, 0)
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


def settings_of(
    spec: Spec, kernel_registers: KernelRegisters, method: TreeMethod, has_blocks: bool, depth: int
) -> ChainSettings:
    product, adder, partial, accumulator = kernel_registers.stages
    fused, is_lone = spec.fused, spec.tree.size == 1 and not (has_blocks and partial.kind == ABSENT)
    unit = trees.FusedUnit(
        math.ldexp(1, fused.alignment_bits or 0),
        fused.rounding.number,
        int(fused.normalize),
        int(fused.addend is Addend.EARLY),
        least_normal(spec.inputs.number_format),
        least_normal(spec.weights.number_format),
        depth,
    )
    return ChainSettings(
        trees.TreeSettings(
            method.number, -0.0 if is_lone else 0.0, method.offset, int(method.is_in_range), product, adder
        ),
        unit,
        partial,
        accumulator,
    )

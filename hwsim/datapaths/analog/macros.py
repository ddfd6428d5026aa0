"""A right operand once it has been programmed: its cells, and the columns and ADCs that read them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import largest_magnitude
from hwsim.datapaths.analog.cells import program
from hwsim.datapaths.analog.periphery import ColumnSettings, code_tables, column_settings, macro_settings
from hwsim.datapaths.analog.placement import Placement
from hwsim.datapaths.integer.operands import LaidOutCall, Totals
from hwsim.datapaths.layout import Rows
from hwsim.datapaths.plan import Call, Plan
from hwsim.datapaths.result import AdcCounts, Sums
from hwsim.errors import OperandError
from hwsim.reference.analog import Column, MacroSettings, analog_dot
from hwsim.spec import Spec
from hwsim.spec.slicing import MOST_SUM, Digits

# Past this load, the cubic of the IR-drop approximation turns upward, while a real bit line saturates.
_MOST_LOAD = 2
_LOADS_AT_ONCE = 1 << 20
MAX_RECORDED_CODES = 1 << 29


class MacroSums(NamedTuple):
    """What reading the macros with a left operand gives, as (G, M, N)."""

    registers: Array
    overflow_map: Array | None
    overflows: int
    observed_bits: int
    clipped: int
    unmeasured: int


@dataclass(frozen=True, eq=False)
class Macros:
    spec: Spec
    slots: Array
    groups: int
    """The number of groups of active rows."""
    planes: list[Array]
    """The cells as (slices, G, K, N); with IR drop, also their magnitudes, and each times its share of the drop."""
    shared: MacroSettings
    columns: ColumnSettings
    tables: Array

    @classmethod
    def of(cls, spec: Spec, b: Array, slots: Array, layer: str, is_grouped: bool) -> "Macros":
        check_digits(spec.slicing.weights, b, "weights")
        placement = Placement(spec, layer, int(slots.max(initial=-1)) + 1, b.shape[2])
        groups, places = -(-placement.slots // spec.slicing.active_rows), np.arange(len(b)) * is_grouped
        cells, compensation = program(placement, b, slots, places)
        shared, planes = macro_settings(spec), [cells]
        if any(adc.load_scale for adc in shared.adcs) and b.size:
            nearness = 1 - slots % spec.array.rows / spec.array.rows
            planes += [np.abs(cells), np.rint(cells * (1 - nearness * nearness)[:, None]).astype(np.int16)]
        columns = column_settings(placement, places, groups, compensation)
        return cls(spec, slots, groups, planes, shared, columns, code_tables(spec))

    @cached_property
    def members(self) -> list[Array]:
        """The indices along k of each group of active rows."""
        group_of = self.slots // self.spec.slicing.active_rows
        return [np.flatnonzero(group_of == group) for group in range(self.groups)]

    @cached_property
    def _overloadable(self) -> list[tuple[int, int, Array]]:
        """(slice, product, indices along k) of each group of rows that full-scale inputs would overload."""
        if len(self.planes) == 1:
            return []
        return [
            (digit, g, ks)
            for digit, adc in enumerate(self.shared.adcs)
            for g, cells in enumerate(self.planes[1][digit])
            for ks in self.members
            if adc.load_scale * self.spec.slicing.inputs.most * cells[ks].sum(0).max() > _MOST_LOAD
        ]

    def check_wire_load(self, a: Rows) -> None:
        """Refuse inputs that load any conversion past the IR-drop approximation. float64 holds these sums exactly."""
        worst = 0.0
        for digit, g, ks in self._overloadable:
            cells = self.planes[1][digit, g, ks].astype(np.float64)
            step = max(_LOADS_AT_ONCE // (max(cells.shape) * len(self.spec.slicing.inputs.digits)), 1)
            for first in range(0, len(a.rows), step):
                inputs = a.data[a.batches[g] + a.rows[first : first + step, None] + a.ks[ks]]
                currents = np.abs(self.spec.slicing.inputs.of(inputs), dtype=np.float64) @ cells
                worst = max(worst, self.shared.adcs[digit].load_scale * currents.max())
        if worst > _MOST_LOAD:
            raise OperandError(
                f"macro.wire_resistance gives a column a load of {worst:.4g} on these inputs, and the IR-drop "
                f"approximation holds only up to {_MOST_LOAD}; lower it, cells.g_max or macro.active_rows"
            )

    @cached_property
    def reach(self) -> float:
        """A bound on the sum of all of an output's addends."""
        slicing, value = self.spec.slicing, 2.0 * MOST_SUM
        if self.spec.adc.level_count is not None:
            level = max(max(-adc.low_edge, adc.high_edge) for adc in self.shared.adcs)
            value = min(value, level * float(self.columns.value_step.max(initial=1)) + 1)
        weight = math.prod(sum(abs(digit.weight) for digit in cut.digits) for cut in (slicing.inputs, slicing.weights))
        known = abs(slicing.weights.constant) * slicing.active_rows * max(map(abs, slicing.inputs.range))
        return self.groups * (value * weight + known)


def check_digits(cut: Digits, x: Array, side: str) -> None:
    """Only a zero point can take an operand out of the range that its digits were laid out for."""
    low, high = cut.range
    if x.size and not low <= int(x.min()) <= int(x.max()) <= high:
        raise OperandError(f"the {side} less their zero points leave {low} to {high}; set {side}.symmetric: false")


Reader = Callable[[Rows, Array, Array, Array, Array, bool], MacroSums]
"""A reader takes the left operand, each row's key, the first and last addend, room for codes, and `map_overflows`."""


def read_macros(plan: Plan, call: Call, reader_of: Callable[[Macros], Reader]) -> Sums:
    """Program the plan's weights, on first use, and read them with a kernel or with the reference."""
    spec, gather, work = plan.datapath.spec, call.gather, LaidOutCall.of(plan, call)
    macros = plan.kept(
        (Macros, gather.layout),
        lambda: Macros.of(spec, work.weights.b, work.weights.slots, plan.layer, plan.groups > 1),
    )
    check_digits(spec.slicing.inputs, work.a.data, "inputs")
    macros.check_wire_load(work.a)
    if macros.reach + largest_magnitude(work.first) + largest_magnitude(work.last) >= 2**63:
        raise OperandError("an analog array's sums, with c and the bias, must stay below 2**63")
    per_output = macros.groups * math.prod(spec.slicing.counts)
    count, records = math.prod(work.shape) * per_output, call.records_adc_codes
    if records and count > MAX_RECORDED_CODES:
        raise OperandError(f"{count:,} ADC codes are past the limit of {MAX_RECORDED_CODES:,}; take fewer samples")
    assert call.noise is not None
    keys, rows = call.noise.keys(gather.vectors), gather.gemm.m
    codes = np.zeros((per_output * records, *work.shape), np.int32)
    by_row = keys.reshape(keys.size // rows if rows else 1, rows)
    read = reader_of(macros)(work.a, by_row, work.first, work.last, codes, call.maps_overflows)
    adc = AdcCounts(count, read.clipped, read.unmeasured, codes if records else None)
    overflows = {"product": 0, "partial": 0, "accumulator": read.overflows}
    return work.sums(Totals(read.registers, overflows, read.observed_bits, read.overflow_map, adc))


class ReferenceMacros:
    """Hands each output to the reference."""

    def __init__(self, macros: Macros) -> None:
        self.macros = macros
        self.tables = macros.tables.tolist()

    def run(self, a: Rows, keys: Array, start: Array, finish: Array, codes: Array, map_overflows: bool) -> MacroSums:
        macros, shape, dots = self.macros, codes.shape[1:], []
        given = [np.broadcast_to(x, shape) for x in (keys[..., None], start, finish)]
        for g, m, n in np.ndindex(shape):
            inputs = [a.data[a.batches[g] + a.rows[m] + a.ks[ks]].tolist() for ks in macros.members]
            columns = [self._slices(g, group, n) for group in range(macros.groups)]
            dots.append(analog_dot(macros.spec, macros.shared, inputs, columns, *(int(x[g, m, n]) for x in given)))
            codes[:, g, m, n] = dots[-1].codes[: len(codes)]
        registers, counts = (np.array([dot[i] for dot in dots], np.int64).reshape(shape) for i in (0, 1))
        bits = max((dot.bits_needed for dot in dots), default=1)
        clipped, unmeasured = sum(dot.clipped for dot in dots), sum(dot.unmeasured for dot in dots)
        return MacroSums(registers, counts if map_overflows else None, int(counts.sum()), bits, clipped, unmeasured)

    def _slices(self, g: int, group: int, n: int) -> list[Column]:
        planes, found = self.macros.planes, []
        for digit in range(len(planes[0])):
            cells, far = (plane[digit, g, self.macros.members[group], n].tolist() for plane in (planes[0], planes[-1]))
            *settings, table = (x[g, group, digit, n].item() for x in self.macros.columns)
            found.append(Column._make((cells, far, *settings, self.tables[table] if self.tables else ())))
        return found

"""A right operand once it has been programmed: its cells, and the columns and ADCs that read them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.analog.cells import program
from hwsim.engine.analog.periphery import ColumnSettings, code_tables, column_settings, macro_settings
from hwsim.engine.analog.placement import Placement
from hwsim.errors import OperandError, warn
from hwsim.reference.analog import Macro
from hwsim.spec import Spec
from hwsim.spec.slicing import MOST_SUM, Digits

_MOST_LOAD = 2


class Readout(NamedTuple):
    """What a left operand gives."""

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
    """Of active rows."""
    planes: list[Array]
    """The cells as (slices, G, K, N); with IR drop, also their magnitudes, and each times its share of the drop."""
    shared: Macro
    columns: ColumnSettings
    tables: Array

    @classmethod
    def of(cls, spec: Spec, b: Array, slots: Array, layer: str, is_grouped: bool) -> "Macros":
        check_digits(spec.slicing.weights, b, "weights")
        placement = Placement(spec, layer, int(slots.max(initial=-1)) + 1, b.shape[2])
        groups, places = -(-placement.slots // spec.slicing.active_rows), np.arange(len(b)) * is_grouped
        cells, compensation = program(placement, b, slots, places)
        shared, planes = macro_settings(spec), [cells]
        load_scales = np.array([adc.load_scale for adc in shared.adcs])
        if load_scales.any() and b.size:
            nearness = 1 - slots % spec.array.rows / spec.array.rows
            planes += [np.abs(cells), np.rint(cells * (1 - nearness * nearness)[:, None]).astype(np.int16)]
            column_sums = planes[1].mean((1, 2, 3)) * min(spec.slicing.active_rows, len(slots))
            if (load_scales * column_sums).max() * spec.slicing.inputs.most / 2 > _MOST_LOAD:
                message = "macro.wire_resistance loads the columns past where its approximation holds"
                warn(message)
        columns = column_settings(placement, places, groups, compensation)
        return cls(spec, slots, groups, planes, shared, columns, code_tables(spec))

    @property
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

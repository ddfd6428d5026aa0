"""The analog array's part in a product: what `engine.summation` is for the digital one."""

import math
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import largest_magnitude
from hwsim.engine.analog.fast import KernelMacros
from hwsim.engine.analog.macros import Macros, check_digits
from hwsim.engine.analog.slow import ReferenceMacros
from hwsim.engine.backend import AdcCounts, Reads
from hwsim.engine.jobs import Totals
from hwsim.errors import OperandError
from hwsim.kernels.layout import Rows
from hwsim.spec import Spec

MAX_RECORDED_CODES = 1 << 29


class Assignment(NamedTuple):
    """How a right operand comes to be on the macros."""

    layer: str
    on_reference: bool
    is_grouped: bool
    """Whether each of its G matrices has tiles of its own. Otherwise they take turns in the same ones."""


class AnalogSummation:
    def __init__(self, isa: str, spec: Spec, b: Array, slots: Array, where: Assignment) -> None:
        macros = Macros.of(spec, b, slots, where.layer, where.is_grouped)
        self.spec, self.cols, self.reach = spec, b.shape[2], macros.reach
        self.conversions_per_output = macros.groups * math.prod(spec.slicing.counts)
        self._macros = ReferenceMacros(macros) if where.on_reference or not b.size else KernelMacros(isa, macros)

    def run(self, a: Rows, start: Array, finish: Array, map_overflows: bool, reads: Reads) -> Totals:
        """`reads.keys` is (G or 1, M)."""
        check_digits(self.spec.slicing.inputs, a.data, "inputs")
        if self.reach + largest_magnitude(start) + largest_magnitude(finish) >= 2**63:
            raise OperandError("an analog array's sums, with c and the bias, must stay below 2**63")
        shape = (len(a.batches), len(a.rows), self.cols)
        count = math.prod(shape) * self.conversions_per_output
        if reads.records and count > MAX_RECORDED_CODES:
            raise OperandError(f"{count:,} ADC codes are past the limit of {MAX_RECORDED_CODES:,}; take fewer samples")
        codes = np.zeros((self.conversions_per_output * reads.records, *shape), np.int32)
        read = self._macros.run(a, reads.keys, start, finish, codes, map_overflows)
        adc = AdcCounts(count, read.clipped, read.unmeasured, codes if reads.records else None)
        overflows = {"product": 0, "partial": 0, "accumulator": read.overflows}
        return Totals(read.registers, overflows, read.observed_bits, read.overflow_map, adc)

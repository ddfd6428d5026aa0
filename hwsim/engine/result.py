"""What the array leaves in its accumulators."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import Array, bit_patterns, locate
from hwsim.arith.buffers import converted, largest_magnitude
from hwsim.engine import schedule
from hwsim.engine.analog.conversions import Conversions
from hwsim.errors import OperandError, UnknownNameError
from hwsim.spec import Spec


class Overflows(int):
    """A count of overflow events that can be split by stage: `count["partial"]`, or `count.by_stage`."""

    by_stage: dict[str, int]

    def __new__(cls, by_stage: dict[str, int]) -> "Overflows":
        count = super().__new__(cls, sum(by_stage.values()))
        count.by_stage = dict(by_stage)
        return count

    def __getnewargs__(self) -> tuple[dict[str, int]]:  # type: ignore[override]
        return (self.by_stage,)

    def __getitem__(self, stage: str) -> int:
        if stage not in self.by_stage:
            raise UnknownNameError(f"no stage '{stage}' is counted here; choose from {', '.join(self.by_stage)}")
        return self.by_stage[stage]


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The accumulators, before any output stage."""

    spec: Spec
    held: Array
    scale: Array
    """The product of the operands' scales. Like `output_bias`, it broadcasts against the registers."""
    output_bias: Array
    """What the output stage has yet to add, where `bias.position` is `output`."""
    overflows: Overflows
    observed_bits: int | None
    """The narrowest accumulator that these operands would not have overflowed. None for a float or exact one."""
    gemm: schedule.Gemm
    is_convolution: bool
    _prove: Callable[[], int | None] = field(compare=False)
    _map_overflows: Callable[[], Array] = field(compare=False)
    underflows: int = 0
    """How often a stage lost bits of a number below its least normal one."""
    remainders: Array | None = None
    conversions: Conversions | None = None
    """Of an analog array."""
    savings: schedule.Savings = schedule.NO_SAVINGS

    @property
    def shape(self) -> tuple[int, ...]:
        return self.held.shape

    @cached_property
    def registers(self) -> Array:
        """The signed integers in the accumulators, as int64 whichever kernel ran."""
        return converted(self.held, np.int64)

    @property
    def stored(self) -> Array:
        """`registers` without a copy, in the kernel's own type and order."""
        return self.held

    @cached_property
    def nans(self) -> int:
        return 0

    @cached_property
    def values(self) -> Array:
        """a @ b + c without `QTensor` scales: int64, or float64 if the accumulator has fraction bits."""
        fraction_bits = self.spec.fraction_bits.accumulator
        integers = converted(self.held, np.int64)
        if fraction_bits > 0:
            floats = integers.astype(np.float64)
            if (
                largest_magnitude(integers) > 1 << 53
                and (inexact := floats.astype(object) != integers.astype(object)).any()
            ):
                raise OperandError(f"{locate(inexact, integers, 'registers')} has no exact float64; use .codes")
            return np.asarray(np.ldexp(floats, -fraction_bits))
        if fraction_bits < 0:
            fits = largest_magnitude(integers) << -fraction_bits < 1 << 63
            return np.asarray((integers if fits else integers.astype(object)) << -fraction_bits)
        return integers

    @property
    def codes(self) -> Array:
        """The accumulators' bit patterns."""
        return bit_patterns(self.held, self.spec.accumulator.bits)

    @property
    def macs(self) -> int:
        """With those that a sparse array skips."""
        return self.gemm.macs

    @property
    def macs_saved(self) -> int:
        return self.savings.macs

    @property
    def cycles_saved(self) -> int | None:
        return None if self.cycles is None else self.savings.cycles

    @property
    def cycles(self) -> int | None:
        return schedule.cycles(self.spec, self.gemm, self.savings)

    @property
    def utilization(self) -> float | None:
        return schedule.utilization(self.spec, self.gemm, self.savings)

    @cached_property
    def proven_bits(self) -> int | None:
        """An accumulator width that no left operand of this format and zero point can overflow."""
        return self._prove()

    def overflow_map(self) -> Array:
        """The overflow events of each output. This runs the product again, on a slower kernel."""
        return self._map_overflows()

    def dequantize(self) -> NDArray[np.float64]:
        """Real numbers: with the operands' scales, and any bias that is left for the output stage."""
        point = self.spec.fraction_bits
        sums = np.ldexp(self.held.astype(np.float64), -point.accumulator)
        return np.asarray((sums + np.ldexp(self.output_bias.astype(np.float64), -point.bias)) * self.scale)

    def __getstate__(self) -> dict[str, object]:
        """Work out what is otherwise put off, since the operands do not travel along."""
        counts = self.overflow_map() if self.overflows else np.zeros(self.shape, np.int32)
        return vars(self) | {"_prove": partial(copy, self.proven_bits), "_map_overflows": partial(np.array, counts)}

    def __repr__(self) -> str:
        return (
            f"Result(shape={self.shape}, overflows={int(self.overflows)}, "
            f"observed_bits={self.observed_bits}, cycles={self.cycles})"
        )

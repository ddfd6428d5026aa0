"""What the array leaves in its accumulators."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import Array, bit_patterns, locate
from hwsim.arith.buffers import converted, largest_magnitude
from hwsim.datapaths.timing import NO_SAVINGS, Gemm, Savings
from hwsim.errors import HwsimError, OperandError, UnknownNameError
from hwsim.spec import Spec

if TYPE_CHECKING:
    from hwsim.datapaths.interface import Datapath


class AdcCounts(NamedTuple):
    conversions: int
    clipped: int
    unmeasured: int
    codes: Array | None
    """The ADC codes. The first axis counts an output's conversions, and the others are the registers'."""


class Sums(NamedTuple):
    """What a kernel or the reference gives."""

    registers: Array
    output_bias: Array
    """What the output stage has yet to add. It broadcasts against the registers."""
    overflows: dict[str, int]
    observed_bits: int | None
    overflow_map: Array | None
    underflows: int = 0
    remainders: Array | None = None
    """What float64 `registers` lack of a wide fixed-point accumulator: floats, or else fractions."""
    adc: AdcCounts | None = None
    codes: Array | None = None
    """The bit patterns, where `registers` has lost some of them, such as a NaN's payload."""
    clipped: int | None = None
    """If the kernel ran the output stage as a short cut, how many outputs it clipped. `registers` then holds them."""

    def rearranged(self, move: Callable[[Array], Array]) -> "Sums":
        counts, rests, codes = (
            None if x is None else move(x) for x in (self.overflow_map, self.remainders, self.codes)
        )
        moved = self._replace(registers=move(self.registers), output_bias=move(self.output_bias))
        if (adc := self.adc) is not None and adc.codes is not None:
            adc = adc._replace(
                codes=np.array([*map(move, adc.codes)], np.int32).reshape(len(adc.codes), *moved.registers.shape)
            )
        return moved._replace(overflow_map=counts, remainders=rests, adc=adc, codes=codes)


@dataclass(frozen=True, eq=False)
class Conversions:
    count: int
    clipped: int
    """Inputs that lay more than half a step outside the ADC's levels."""
    unmeasured: int
    """Sums outside those that the spec's figures were measured on."""
    codes: Callable[[], Array] = field(repr=False)
    """This reruns the product for its ADC codes, by the result's axes, group of active rows, pass and weight slice."""
    sums: Callable[[], Array] = field(repr=False)
    """What an ideal column has in each of those places."""
    _powers: Callable[[], tuple[float, float]] = field(repr=False)

    @cached_property
    def powers(self) -> tuple[float, float]:
        """The summed squares of what a digital array would hold, and of this one's errors."""
        return self._powers()

    @property
    def snr_db(self) -> float | None:
        return decibels(*self.powers)

    def __getstate__(self) -> dict[str, object]:
        """The operands do not travel along."""
        return vars(self) | {"powers": self.powers, "codes": _gone, "sums": _gone, "_powers": _gone}


def _gone() -> Array:
    raise HwsimError("a pickled result has no operands to run again; take its codes first")


def decibels(signal: float, noise: float) -> float | None:
    """The ratio of two powers in dB, or None if either is 0."""
    return 10 * math.log10(signal / noise) if signal and noise else None


def summed_squares(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())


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


@dataclass(eq=False, repr=False)
class Result:
    """The accumulators, before any output stage."""

    datapath: "Datapath"
    sums: Sums
    scales: tuple[Array, Array]
    """The scales of the rows and of the columns. Both broadcast against the registers."""
    gemm: Gemm
    is_convolution: bool
    _prove: Callable[[], int | None]
    _run_with_map: Callable[[], Sums]
    conversions: Conversions | None = None
    """The ADC conversions, on an analog array."""
    savings: Savings = NO_SAVINGS
    count_inexact: Callable[[], int] | None = None

    @property
    def spec(self) -> Spec:
        return self.datapath.spec

    @property
    def held(self) -> Array:
        """The accumulators as the kernel left them, in its own type and order."""
        return self.sums.registers

    @property
    def shape(self) -> tuple[int, ...]:
        return self.held.shape

    @cached_property
    def scale(self) -> Array:
        """The product of the operands' scales. It may have an entry for every output."""
        return np.asarray(self.scales[0] * self.scales[1])

    @property
    def output_bias(self) -> Array:
        """What the output stage has yet to add, where `bias.position` is `output`."""
        return self.sums.output_bias

    @property
    def overflows(self) -> Overflows:
        return Overflows(self.sums.overflows)

    @cached_property
    def inexact(self) -> int | None:
        """For a user's own PE, how many outputs differ from exact arithmetic, rounded once to the accumulator."""
        return self.count_inexact() if self.count_inexact else None

    @property
    def observed_bits(self) -> int | None:
        """The narrowest accumulator that these operands would not have overflowed. None for a float or exact one."""
        return self.sums.observed_bits

    @property
    def underflows(self) -> int:
        """How often a stage lost bits of a number below its least normal one."""
        return self.sums.underflows

    @cached_property
    def registers(self) -> Array:
        """The signed integers in the accumulators, as int64 whichever kernel ran."""
        return converted(self.held, np.int64)

    @property
    def stored(self) -> Array:
        """`registers` without a copy, in the kernel's own type and order."""
        return self.held

    @property
    def for_output_stage(self) -> Array:
        """The registers' integers, or float32 values on a datapath that has no integer readout."""
        return self.held

    @property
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
        """The number of multiply-accumulates, including those that a sparse array skips."""
        return self.gemm.macs

    @property
    def macs_saved(self) -> int:
        return self.savings.macs

    @property
    def cycles_saved(self) -> int | None:
        return None if self.cycles is None else self.savings.cycles

    @property
    def cycles(self) -> int | None:
        return self.datapath.cycles(self.gemm, self.savings)

    @property
    def utilization(self) -> float | None:
        return self.datapath.utilization(self.gemm, self.savings)

    @cached_property
    def proven_bits(self) -> int | None:
        """An accumulator width that no left operand of this format and zero point can overflow."""
        return self._prove()

    def overflow_map(self) -> Array:
        """The overflow events of each output. This runs the product again, on a slower kernel."""
        counts = self.sums.overflow_map
        counts = self._run_with_map().overflow_map if counts is None else counts
        assert counts is not None
        return counts

    def dequantize(self) -> NDArray[np.float64]:
        """Real numbers: with the operands' scales, and any bias that is left for the output stage."""
        point = self.spec.fraction_bits
        sums = np.ldexp(self.held.astype(np.float64), -point.accumulator)
        return np.asarray((sums + np.ldexp(self.output_bias.astype(np.float64), -point.bias)) * self.scale)

    def __getstate__(self) -> dict[str, object]:
        """Work out what is otherwise put off, since the operands do not travel along."""
        counts = self.overflow_map() if self.overflows else np.zeros(self.shape, np.int32)
        known = {
            "proven_bits": self.proven_bits,
            "inexact": self.inexact,
            "sums": self.sums._replace(overflow_map=counts),
        }
        return vars(self) | known | {"_prove": None, "_run_with_map": None, "count_inexact": None}

    def __repr__(self) -> str:
        return (
            f"Result(shape={self.shape}, overflows={self.overflows and int(self.overflows)}, "
            f"observed_bits={self.observed_bits}, cycles={self.cycles})"
        )

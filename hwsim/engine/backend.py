"""The arithmetic that the engine asks for. The kernels and the reference each provide all of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.engine.grid import Grid
from hwsim.engine.ports import Reals
from hwsim.engine.window import Window
from hwsim.formats import QTensor
from hwsim.formats.scaling import ScaleRule
from hwsim.spec import Spec
from hwsim.spec.sections import Average, Elementwise, Quantizer, Requantize, Sum

STAGES = ("bias", "product", "partial", "accumulator")
REAL_STAGES = ("bias", "product", "tree", "partial", "accumulator")


class Reads(NamedTuple):
    """What an analog array needs beside its operands."""

    keys: Array
    """For each left vector's draws. They have the result's axes, with length 1 for its columns."""
    records: bool = False


class AdcCounts(NamedTuple):
    conversions: int
    clipped: int
    unmeasured: int
    codes: Array | None
    """By conversion, and then as the registers."""


class Sums(NamedTuple):
    registers: Array
    output_bias: Array
    """What the output stage has yet to add. It broadcasts against the registers."""
    overflows: dict[str, int]
    observed_bits: int
    overflow_map: Array | None
    underflows: int = 0
    remainders: Array | None = None
    """What float64 `registers` lack of a wide fixed-point accumulator: floats, or else fractions."""
    adc: AdcCounts | None = None

    def rearranged(self, move: Callable[[Array], Array]) -> "Sums":
        counts, rests = (None if x is None else move(x) for x in (self.overflow_map, self.remainders))
        moved = self._replace(registers=move(self.registers), output_bias=move(self.output_bias))
        if (adc := self.adc) is not None and adc.codes is not None:
            adc = adc._replace(
                codes=np.array([*map(move, adc.codes)], np.int32).reshape(len(adc.codes), *moved.registers.shape)
            )
        return moved._replace(overflow_map=counts, remainders=rests, adc=adc)


class Term(NamedTuple):
    """(x − zero_point)·ratio, where ratio is one number or one for each position on x's last axis."""

    x: Array
    zero_point: int
    ratio: Array | float


class Codes(NamedTuple):
    """They stand for (x − zero_point)·unit."""

    x: Array
    zero_point: int
    unit: float


class Loaded(Protocol):
    """A right operand, ready to meet any number of left ones. Operands are integers of their formats."""

    def multiply(self, a: Array, a_zero: Array, start: Array, bias: Array, map_overflows: bool) -> Sums:
        """Zero points broadcast against their operand; `start` and `bias` against the result."""


class LoadedReals(Protocol):
    """The same, on a datapath on real numbers."""

    def multiply(self, a: Reals, start: Array, streams: Array | None) -> Sums:
        """`start` is float64, and `streams` has a key for each output's draws. Both broadcast against the result."""


class Backend(Protocol):
    """Methods that return a pair give the integers on the grid, and how many of them were clipped."""

    def load_matrices(self, spec: Spec, b: Array, b_zero: Array) -> Loaded:
        """b is (G, K, N). It takes (G, M, K) and gives (G, M, N)."""

    def load_filters(self, spec: Spec, filters: Array, zero: Array, window: Window, groups: int) -> Loaded:
        """Filters are (O, C / groups, h, w), with (O,) zero points. It takes NCHW and gives NHWC."""

    def load_reals(self, spec: Spec, b: Reals, window: Window | None, groups: int) -> LoadedReals:
        """Matrices without a window, and filters with one, laid out as above."""

    def read_out(self, stage: Requantize, registers: Array, bias: Array) -> tuple[Array, int]: ...

    def requantize(
        self, stage: Requantize, x: Array, scale: Array, grid: Grid, noise: Array | None
    ) -> tuple[Array, int]: ...

    def combine(self, unit: Elementwise, terms: Sequence[Term], offset: Array | float, grid: Grid) -> tuple[Array, int]:
        """The sum of one or two terms of the same shape, and an offset that is shaped like a ratio."""

    def quantize(self, x: Array, grid: Grid, method: Quantizer = Quantizer.RECIPROCAL) -> tuple[Array, int]:
        """Of float32 numbers that are not NaN. By default, nearest_even(f32(x·f32(1 / unit)))."""

    def quantize_dynamically(self, x: Array, rule: ScaleRule, axes: Sequence[int] | None) -> QTensor:
        """By the range over `axes`, which count from the end, or over the whole tensor."""

    def add_offsets(self, x: Array, offsets: Array) -> Array:
        """f32(f32(x) + offset), of integers and float64 offsets that broadcast against them."""

    def add(self, unit: Elementwise, method: Sum, terms: Sequence[Codes], grid: Grid) -> tuple[Array, int]:
        """One or two terms of the same shape, by any method but `multiplier`."""

    def average(self, method: Average, sums: Array, counts: Array, unit: float, grid: Grid) -> tuple[Array, int]:
        """In float32, of sums of distances from a zero point. The counts broadcast against them."""

    def function(self, name: str, x: Array) -> Array:
        """This and the rest take and give float32. The rest work along the last axis."""

    def total(self, x: Array) -> Array: ...

    def softmax(self, x: Array) -> Array: ...

    def normalize(self, x: Array, epsilon: float) -> Array: ...

"""The tensors that a test bench loads and checks."""

from dataclasses import dataclass, replace

import numpy as np

from hwsim.arith.arrays import Array, as_float64, integer_dtype
from hwsim.datapaths.result import Result
from hwsim.formats import Format, IntegerFormat, get_format
from hwsim.spec import Spec
from hwsim.verify.words import Word

FLOAT32 = Word.of(get_format("fp32"))
PATTERN64 = Word(64, signed=False)
RESULTS = ("accumulators", "outputs")
ADC_CODES = "adc_codes"
CONVERSIONS = (ADC_CODES, "ideal_sums")
"""An export of an analog array can have these too. They have more axes, and are no part of a workload."""
PACKED = ("weight_values", "weight_indices")
"""An export of a sparse array can have these beside its `weights`. They too are no part of a workload."""
AXES = {
    **dict.fromkeys(("inputs", "input_zero_points", "input_scales", "read_numbers"), "gmk"),
    **dict.fromkeys(("weights", "weight_zero_points", "weight_scales"), "gkn"),
    **dict.fromkeys(("start", "bias", "bias_shifts", "keys", "multipliers", "shifts", "scales"), "gmn"),
    **dict.fromkeys(("float64_scales", "prescales", "offsets", "draws", *RESULTS), "gmn"),
}
"""Every tensor that a workload can have. All but operands and results may have length 1 where they do not vary."""
BY_BLOCK = ("read_numbers", "input_zero_points", "input_scales", "weight_zero_points", "weight_scales")
"""These have one entry along k for each block, or for all of it."""
UNIT_OPERANDS = ("inputs", "second_inputs")
UNIT_MEMORIES = {"entries": "table", "multipliers": "multipliers", "offsets": "offsets"}
"""The tensor that holds each list among a unit's settings."""
UNIT_TENSORS = (*UNIT_OPERANDS, *UNIT_MEMORIES.values(), "outputs")


@dataclass(frozen=True, eq=False)
class Signal:
    stored: Array
    word: Word

    @classmethod
    def of(cls, storage: Array, fmt: Format) -> "Signal":
        """Take over what a `QTensor` stores."""
        word = Word.of(fmt)
        return cls(storage if isinstance(fmt, IntegerFormat) else word.stored(fmt.from_storage(storage)), word)

    @classmethod
    def of_floats(cls, x: Array) -> "Signal":
        """Round to float32 codes, with one code for all NaNs."""
        with np.errstate(over="ignore"):
            floats = np.asarray(x, np.float32)
        return cls(np.where(np.isnan(floats), np.uint32(0x7FC00000), floats.view(np.uint32)), FLOAT32)

    @classmethod
    def of_float64_bits(cls, x: Array) -> "Signal":
        return cls(np.array(x, np.float64).view(np.uint64), PATTERN64)

    @classmethod
    def of_result(cls, result: Result) -> "Signal":
        word = accumulator_word(result.spec)
        return cls(result.stored if word.format is None else result.codes, word)

    def storage(self, fmt: Format) -> Array:
        """Return the bits as a `QTensor` stores them. Its format has this width, and may read them differently."""
        if not isinstance(fmt, IntegerFormat):
            return fmt.to_storage(self.word.patterns(self.stored))
        stored = self.stored if fmt.signed == self.word.signed else Word.of(fmt).stored(self.word.patterns(self.stored))
        return stored.astype(integer_dtype(fmt.low, fmt.high), copy=False)

    @property
    def values(self) -> Array:
        return self.word.values(self.stored)

    @property
    def as_float64_bits(self) -> Array:
        """The float64 numbers whose bit patterns it holds."""
        return self.stored.astype(np.uint64).view(np.float64)

    def numbers(self, dtype: np.dtype[np.generic], is_rounded: bool = False) -> Array:
        """Return the register's integers for an integer `dtype`, or else its values, rounded to float32 if asked."""
        if dtype.kind == "i":
            return self.stored.astype(dtype, copy=False)
        if not is_rounded:
            return self.values
        wide = self.values if self.word.format else np.ldexp(as_float64(self.stored), -self.word.fraction_bits)
        with np.errstate(over="ignore"):
            return np.array(wide, np.float32)

    def holding(self, stored: Array) -> "Signal":
        return replace(self, stored=stored)


def accumulator_word(spec: Spec) -> Word:
    register = spec.registers.accumulator
    return Word(register.bits, True, register.fraction_bits) if register.format is None else Word.of(register.format)


def compact(x: Array) -> Array:
    """Cut each axis along which nothing varies to length 1."""
    for axis in range(x.ndim):
        if x.shape[axis] > 1 and (x == (first := x.take([0], axis))).all():
            x = first
    return x

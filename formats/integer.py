"""Integers and fixed point: two's complement or unsigned, 1 to 32 bits."""

import math
import operator
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwsim.arith.arrays import Array, as_integers, as_numbers, integer_dtype, locate
from hwsim.arith.modes import Rounding
from hwsim.arith.rounding import round_float
from hwsim.errors import FormatError, OperandError
from hwsim.formats.base import MAX_BITS, Format, noise_for, settle
from hwsim.formats.neighbours import NO_CODE

MAX_FRACTION_BITS = 64
_NAME = re.compile(r"(u?)(?:int(\d{1,4})|fixed(\d{1,4})_(\d{1,4}))(_narrow)?")
# Far outside every format, yet small enough for rounding in float64 to be exact.
_FAR = float(1 << 40)


@dataclass(frozen=True)
class IntegerFormat(Format):
    """The integers from `low` to `high`, times 2**-fraction_bits.

    A narrow format gives up one code: the most negative if it is signed, the largest if not.
    """

    bits: int
    signed: bool = True
    narrow: bool = False
    fraction_bits: int = 0
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        # numpy's integers would overflow in the shifts below.
        settle(self, bits=operator.index(self.bits), fraction_bits=operator.index(self.fraction_bits))
        stem = f"fixed{self.bits}_{self.fraction_bits}" if self.fraction_bits else f"int{self.bits}"
        usual_name = f"{'' if self.signed else 'u'}{stem}{'_narrow' if self.narrow else ''}"
        settle(self, name=self.name or usual_name, code_order="twos_complement" if self.signed else "unsigned")
        if not 1 + self.narrow <= self.bits <= MAX_BITS:
            raise FormatError(f"{self.name}: the width must be from {1 + self.narrow} to {MAX_BITS} bits")
        if not 0 <= self.fraction_bits <= MAX_FRACTION_BITS:
            raise FormatError(f"{self.name}: there can be 0 to {MAX_FRACTION_BITS} fraction bits")

    @classmethod
    def from_name(cls, name: str) -> "IntegerFormat | None":
        """`int8`, `uint4`, `fixed8_4` (bits, fraction bits) or `ufixed8_4`; any may end in `_narrow`."""
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        unsigned, integer_bits, fixed_bits, fraction_bits, narrow = match.groups()
        return cls(int(integer_bits or fixed_bits), not unsigned, bool(narrow), int(fraction_bits or 0))

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1)) + self.narrow if self.signed else 0

    @property
    def high(self) -> int:
        return (1 << (self.bits - 1)) - 1 if self.signed else (1 << self.bits) - 1 - self.narrow

    @property
    def step(self) -> float:
        return math.ldexp(1, -self.fraction_bits)

    @cached_property
    def min_value(self) -> float:
        return self.low * self.step

    @cached_property
    def max_value(self) -> float:
        return self.high * self.step

    def decode(self, codes: Any) -> NDArray[np.float64]:
        return np.asarray(self._steps(codes) * self.step, np.float64)

    @cached_property
    def nan_codes(self) -> None:
        return None

    @cached_property
    def infinity_codes(self) -> tuple[None, None]:
        return None, None

    def scale_for(self, amax: Array) -> Array:
        return amax / self.full_scale

    def codes_or_none(self, x: Array, mode: Rounding, saturate: bool, noise: Array | int = 0) -> Array:
        """Integers round on the signed number, stochastically too, and overflow in every mode."""
        steps = self.rounded_steps(np.where(np.isnan(x), 0, x), mode, noise)
        held = self.clipped(steps)
        return np.where(np.isnan(x) | ((held != steps) & (not saturate)), np.int64(NO_CODE), self.from_storage(held))

    def round_to_steps(self, x: Array, rounding: Rounding, seed: int, random_bits: int) -> Array:
        """float64 numbers as a whole number of steps, not yet limited to the format's range."""
        if (missing := np.isnan(x)).any():
            raise FormatError(f"{locate(missing, x, 'x')}, and {self.name} has no NaN")
        return self.rounded_steps(x, rounding, noise_for(rounding, x.shape, seed, random_bits))

    def rounded_steps(self, x: Array, rounding: Rounding, noise: Array | int) -> Array:
        steps = np.clip(x, -_FAR * self.step, _FAR * self.step) / self.step
        return np.asarray(round_float(steps, rounding.number, noise))

    def clipped(self, steps: Array) -> Array:
        return np.asarray(np.clip(steps, self.low, self.high), integer_dtype(self.low, self.high))

    def exact_steps(self, x: object, what: str) -> Array:
        """The integers behind numbers that must already be values of the format."""
        given = as_numbers(x, what)
        steps, bad = as_integers(given, self.low, self.high, self.fraction_bits)
        if bad is not None:
            raise OperandError(f"{locate(bad, given, what)} is not a value of {self.described()}")
        return steps.astype(integer_dtype(self.low, self.high))

    def _steps(self, patterns: Array) -> Array:
        return patterns - ((patterns >> (self.bits - 1)) << self.bits) if self.signed else patterns

    def is_code(self, patterns: Array) -> Array:
        left_out = 1 << (self.bits - 1) if self.signed else (1 << self.bits) - 1
        return np.asarray(patterns != left_out) if self.narrow else super().is_code(patterns)

    def to_storage(self, codes: ArrayLike) -> Array:
        """The signed integers that the codes stand for."""
        return np.asarray(self._steps(self.checked_codes(codes)), integer_dtype(self.low, self.high))

    def described(self) -> str:
        if self.fraction_bits:
            return f"{self.name} ({self.min_value} to {self.max_value} in steps of {self.step})"
        return f"{self.name} (whole numbers from {self.low} to {self.high})"

"""What a float datapath leaves in its accumulators."""

from fractions import Fraction
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hwsim.arith.arrays import Array, as_float64, as_numbers, bit_patterns, locate
from hwsim.arith.rounding import signed_range
from hwsim.datapaths.result import Result
from hwsim.errors import OperandError
from hwsim.formats.qtensor import exact_codes
from hwsim.spec import Spec
from hwsim.spec.sections import NanCode


class FloatResult(Result):
    """`held` has each accumulator's value, or the nearest float to it beside `remainders`."""

    @property
    def remainders(self) -> Array | None:
        return self.sums.remainders

    @cached_property
    def registers(self) -> Array:
        """Signed integers if the accumulator is fixed point, as Python's above 64 bits. Otherwise `values`."""
        accumulator = self.spec.registers.accumulator
        if accumulator.format is not None:
            return self.values
        assert self.remainders is not None
        if accumulator.bits <= 64 and not self.remainders.any():
            return np.asarray(np.ldexp(self.held, accumulator.fraction_bits)).astype(np.int64, order="C")
        unit, parts = Fraction(2) ** -accumulator.fraction_bits, zip(self.held.flat, self.remainders.flat, strict=True)
        integers = [int((Fraction(high) + Fraction(low)) / unit) for high, low in parts]
        return np.array(integers, np.int64 if accumulator.bits <= 64 else object).reshape(self.shape)

    @property
    def stored(self) -> Array:
        return self.registers

    @cached_property
    def values(self) -> Array:
        """a @ b + c in float64, with block scales but without those that are applied later."""
        if self.remainders is not None and (inexact := np.asarray(self.remainders != 0, bool)).any():
            raise OperandError(f"{locate(inexact, self.registers, 'registers')} has no exact float64; use .codes")
        return self._with_one_nan().astype(np.float64, order="C", copy=False)

    @property
    def codes(self) -> Array:
        fmt, bits = self.spec.registers.accumulator.format, self.spec.accumulator.bits
        if fmt is None:
            return (
                bit_patterns(self.registers, bits) if bits <= 64 else np.asarray(self.registers % (1 << bits), object)
            )
        return accumulator_codes(self.spec, self.values)

    @cached_property
    def nans(self) -> int:
        return int(np.count_nonzero(np.isnan(self.held))) if np.isnan(self.held.max(initial=0)) else 0

    def _with_one_nan(self) -> Array:
        """Processors differ in the sign and payload of the NaNs that they make."""
        return np.where(np.isnan(self.held), np.nan, self.held) if self.nans else self.held

    @property
    def rounded_to_odd(self) -> Array:
        """The values as float64 that round to any narrower format as the exact ones would."""
        x = self._with_one_nan()
        if self.remainders is not None and self.remainders.any():
            beside = np.nextafter(x, np.where(self.remainders > 0, np.inf, -np.inf))
            x = np.where((self.remainders != 0) & (x.view(np.int64) & 1 == 0), beside, x)
        return x

    @property
    def for_output_stage(self) -> Array:
        """The values, rounded once to float32."""
        with np.errstate(over="ignore"):
            return np.array(self.rounded_to_odd, np.float32, order="K")

    def dequantize(self) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            return np.asarray(
                self._with_one_nan() * (self.scale.reshape(()) if self.scale.size == 1 else self.scale), np.float64
            )


def accumulator_codes(spec: Spec, values: Array) -> Array:
    """The bit patterns of these values, in an accumulator that has a format."""
    fmt = spec.registers.accumulator.format
    assert fmt is not None
    codes = exact_codes(fmt, values, "values")
    if spec.accumulator.nan is NanCode.ALL_ONES and np.isnan(fmt.decode(ones := (1 << (fmt.bits - 1)) - 1)):
        codes = np.where(np.isnan(values), codes.dtype.type(ones), codes)
    return codes


def exact_start(spec: Spec, c: object) -> Array:
    """c as float64. It must be a value of the accumulator."""
    given, accumulator = as_numbers(c, "c"), spec.registers.accumulator
    if accumulator.format is not None:
        return accumulator.format.decode(exact_codes(accumulator.format, given, "c"))
    start = as_float64(given)
    if (bad := (nearest_start(spec, start)[0] != start) | (start.astype(object) != given.astype(object))).any():
        what = f"the {accumulator.bits}-bit accumulator with {accumulator.fraction_bits} fraction bits"
        raise OperandError(f"{locate(bad, given, 'c')} is not a value of {what}, or not one that float64 holds")
    return np.asarray(start + 0.0)


def nearest_start(spec: Spec, x: Array) -> tuple[Array, Array]:
    """The accumulator's nearest value to each float64, and where that had to saturate."""
    accumulator = spec.registers.accumulator
    if (fmt := accumulator.format) is not None:
        return fmt.decode(fmt.encode(x)), np.asarray((x < fmt.min_value) | (x > fmt.max_value))
    point = accumulator.fraction_bits
    (least, most) = signed_range(min(accumulator.bits, accumulator.fraction_bits + 1000))
    with np.errstate(all="ignore"):
        steps = np.ldexp(x, point)
        rounded = np.where(np.abs(steps) < 2.0**53, np.ldexp(np.rint(steps), -point), x)
    low, high = (float(end / Fraction(2) ** point) for end in (least, most))
    held = np.clip(rounded, low, high if high < -low else np.nextafter(high, 0))
    return np.asarray(held + 0.0), np.asarray(held != rounded)

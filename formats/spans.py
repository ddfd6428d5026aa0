"""How many bits a format's values need when they are written out in fixed point."""

import math
from typing import NamedTuple

import numpy as np

from hwsim.arith.arrays import Array, locate
from hwsim.errors import FormatError
from hwsim.formats.base import MAX_TABLE_BITS, Format
from hwsim.formats.blocks import BlockFormat
from hwsim.formats.floats import FloatFormat
from hwsim.formats.integer import IntegerFormat
from hwsim.formats.posits import PositFormat

# What numbers that nothing has scaled are taken to stay below.
_USUAL_MAGNITUDE = 16.0


class Span(NamedTuple):
    """Every finite value is an integer from `low` to `high`, times 2**-fraction_bits."""

    low: int
    high: int
    fraction_bits: int
    precision: int
    """The most bits from a value's first one to its last."""

    @property
    def most(self) -> int:
        return max(-self.low, self.high)

    @classmethod
    def of(cls, values: Array) -> "Span":
        nonzero = values[np.isfinite(values) & (values != 0)].astype(np.float64)
        if not nonzero.size:
            return cls(0, 0, 0, 0)
        fractions, exponents = np.frexp(nonzero)
        significands = np.ldexp(fractions, 53).astype(np.int64)
        lengths = 54 - np.frexp(significands & -significands)[1]
        point = int((lengths - exponents).max())
        return cls(
            _steps(min(nonzero.min(), 0), point), _steps(max(nonzero.max(), 0), point), point, int(lengths.max())
        )


def _steps(value: float, fraction_bits: int) -> int:
    numerator, denominator = float(value).as_integer_ratio()
    return (numerator << max(fraction_bits, 0)) // (denominator << max(-fraction_bits, 0))


def element_of(fmt: Format) -> Format:
    return fmt.element if isinstance(fmt, BlockFormat) else fmt


def span_of(fmt: Format) -> Span:
    """Return the span of a format, or of a block format's elements."""
    fmt = element_of(fmt)
    if "_span" not in vars(fmt):
        vars(fmt)["_span"] = _span(fmt)
    span: Span = vars(fmt)["_span"]
    return span


def _span(fmt: Format) -> Span:
    if isinstance(fmt, IntegerFormat):
        return Span(fmt.low, fmt.high, fmt.fraction_bits, fmt.bits)
    if fmt.bits <= MAX_TABLE_BITS:
        return Span.of(fmt.value_table)
    if isinstance(fmt, FloatFormat | PositFormat):
        precision = fmt.mantissa_bits + 1 if isinstance(fmt, FloatFormat) else fmt.bits - 2 - fmt.es
        point = 1 - math.frexp(fmt.least_positive)[1] + (precision - 1) * fmt.redundant
    else:  # Nothing is known of its values but that float64 holds them.
        precision, point = 53, 1074
    return Span(_steps(min(fmt.min_value, 0), point), _steps(max(fmt.max_value, 0), point), point, precision)


def is_cast(fmt: Format) -> bool:
    """Whether numbers go into it as they are, with no scale."""
    return type(fmt) is FloatFormat and fmt.is_wide


def working_magnitude(fmt: Format | None) -> float:
    """Where a tensor's largest numbers land once scaled. None stands for groups, whose scales join the sum."""
    if isinstance(fmt, BlockFormat):
        return fmt.full_scale * fmt.scale.max_value if fmt.tensor_scale else _USUAL_MAGNITUDE
    if fmt is None or is_cast(fmt):
        return _USUAL_MAGNITUDE
    return fmt.full_scale if isinstance(fmt, IntegerFormat | PositFormat) else max(fmt.max_value, -fmt.min_value)


def least_normal(fmt: Format) -> float:
    """Return the least normal magnitude, or 0 for a format without subnormals."""
    fmt = element_of(fmt)
    if not isinstance(fmt, FloatFormat) or not fmt.exponent_bits or not fmt.subnormals:
        return 0.0
    return math.ldexp(fmt.least_positive, fmt.mantissa_bits)


def as_steps(fmt: Format, codes: Array, what: str) -> Array:
    """Turn codes into the integers of their format's `Span`."""
    span, is_short = span_of(fmt), fmt.bits <= MAX_TABLE_BITS
    values, dtype = fmt.value_table if is_short else fmt.decode(codes), np.int16 if span.most < 1 << 15 else np.int64
    is_number = np.isfinite(values)
    if not is_number.all() and (bad := ~(is_number[codes] if is_short else is_number)).any():
        raise FormatError(
            f"{locate(bad, fmt.decode(codes), what)}, and a fixed-point accumulator has no infinity or NaN"
        )
    steps: Array = np.ldexp(np.where(is_number, values, 0), span.fraction_bits).astype(dtype)
    return np.asarray(steps[codes]) if is_short else steps

"""Hypothesis strategies, for property tests of a format or of hardware that uses one."""

import math
from typing import Any

import numpy as np

from hwsim.arith.modes import Rounding
from hwsim.errors import FormatError, HwsimError
from hwsim.formats import (
    Codebook,
    FloatFormat,
    Format,
    IntegerFormat,
    LogFormat,
    PositFormat,
    PowerSumFormat,
    get_format,
)
from hwsim.formats.floats import Specials
from hwsim.formats.spans import element_of

try:
    from hypothesis import assume
    from hypothesis import strategies as st
except ImportError:
    raise HwsimError("these strategies need hypothesis: pip install hypothesis") from None

__all__ = ["codes", "formats", "numbers", "roundings", "values"]


def roundings(stochastic: bool = False) -> st.SearchStrategy[str]:
    return st.sampled_from([mode.value for mode in Rounding if stochastic or mode is not Rounding.STOCHASTIC])


def codes(format: Any) -> st.SearchStrategy[int]:
    """Any code, and often one beside a power of two or an end, where the special cases lie."""
    fmt = get_format(format)
    count = 1 << fmt.bits
    steps = [sign * (1 << i) for i in range(fmt.bits + 1) for sign in (1, -1)]
    marks = sorted({mark + step for mark in (0, count // 2) for step in steps})
    near_marks = st.builds(lambda mark, offset: (mark + offset) % count, st.sampled_from(marks), st.integers(-2, 1))
    return (st.integers(0, count - 1) | near_marks).filter(lambda code: bool(fmt.is_code(np.array(code))))


def values(format: Any, finite: bool = True) -> st.SearchStrategy[float]:
    fmt = get_format(format)
    return codes(fmt).map(lambda code: float(fmt.decode(code))).filter(lambda x: math.isfinite(x) or not finite)


def numbers(format: Any) -> st.SearchStrategy[float]:
    """What is hard to round: values, midpoints, their float64 and float32 neighbours, and numbers out of range."""
    fmt = get_format(format)
    element = element_of(fmt)

    def next_midpoint(value: float) -> float:
        if fmt.bits > 16 and (element.has_own_encode or isinstance(element, IntegerFormat)):
            following = np.array((int(fmt.encode(value)) + 1) % (1 << fmt.bits))
            other = float(fmt.decode(following)) if fmt.is_code(following) else value
            return value / 2 + other / 2 if math.isfinite(other) else value
        with np.errstate(all="ignore"):
            midpoint = fmt.half_lines[value < 0].gap(np.array([abs(value)])).midpoint
        return -float(midpoint[0]) if value < 0 else float(midpoint[0])

    def beside(x: float, dtype: Any, direction: float) -> float:
        with np.errstate(over="ignore"):
            return float(np.nextafter(dtype(x), dtype(direction * math.inf))) if direction else x

    marks = values(fmt) | values(fmt).map(next_midpoint)
    near = st.builds(beside, marks, st.sampled_from([np.float64, np.float32]), st.sampled_from([0, -1, 1]))
    return st.one_of(near, near, st.floats(fmt.min_value, fmt.max_value), st.floats(allow_nan=False))


@st.composite
def formats(draw: st.DrawFn, max_bits: int = 12) -> Format:
    """A format of any built-in family but blocks, with random parameters."""
    bits, signed = draw(st.integers(2, max_bits)), draw(st.sampled_from([True, True, False]))
    family = draw(st.sampled_from(["float", "float", "float", "integer", "posit", "log", "powers", "codebook"]))
    try:
        if family == "float":
            e, bias = draw(st.integers(0, min(bits - signed, 9))), draw(st.none() | st.integers(-20, 40))
            subnormals, zero = draw(st.sampled_from([(True, True), (True, True), (False, True), (False, False)]))
            return FloatFormat(e, bits - signed - e, draw(st.sampled_from(Specials)), bias, signed, subnormals, zero)
        if family == "integer":
            return IntegerFormat(bits, signed, draw(st.booleans()), draw(st.integers(0, 8)))
        if family == "posit":
            return PositFormat(bits, draw(st.integers(0, 5)))
        if family == "log":
            return LogFormat(bits, draw(st.integers(max(bits - 8, 0), bits)), signed)
        if family == "powers":
            return PowerSumFormat(bits, draw(st.integers(1, 4)), signed)
        finite = st.floats(-1e6, 1e6, allow_subnormal=False).map(lambda x: x + 0.0)
        listed = finite | st.sampled_from([0.0, 1.0, math.inf, math.nan])
        return Codebook(draw(st.lists(listed, min_size=2, max_size=min(1 << bits, 20), unique_by=str)))
    except FormatError:
        assume(False)
        raise

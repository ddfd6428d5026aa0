"""Turning real scales into the settings of TFLite's operators.

LiteRT works some ratios out in float32 and others in float64. Each function here follows its kernel in that.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from hwsim.arith.arrays import Array
from hwsim.arith.rounding import NEAREST_AWAY, round_float
from hwsim.engine.nonlinear.settings import Function, inputs_of
from hwsim.engine.quant_params import QuantParams
from hwsim.engine.runtimes import single
from hwsim.errors import OperandError
from hwsim.formats import IntegerFormat
from hwsim.reference.tflite import (
    Add,
    HardSwish,
    LeakyRelu,
    Lookup,
    Mean,
    Multiplier,
    Multiply,
    Pointwise,
    Pool,
    Rescale,
    Rsqrt,
    Sigmoid,
    Softmax8,
    Softmax16,
)

NARROW_BITS, WIDE_BITS = 8, 16
"""TFLite has kernels for codes of these two widths. Other codes take the next wider one."""
_INTERVALS = 512
_FAR = float(1 << 40)


def is_wide(*grids: QuantParams) -> bool:
    return any(grid.format.bits > NARROW_BITS for grid in grids)


def _rounded(x: Array) -> Array:
    """Round with ties away from zero, and keep the type."""
    return np.asarray(round_float(np.clip(x.astype(np.float64), -_FAR, _FAR), NEAREST_AWAY, 0), x.dtype)


def multiplier(ratio: float | np.float32) -> Multiplier:
    if not ratio < 2**31 - 0.5:
        raise OperandError(f"a scale of {ratio:.6g} is too large for TFLite's multiplier")
    fraction, exponent = math.frexp(ratio)
    word = math.floor(math.ldexp(fraction, 31) + 0.5)
    if word == 1 << 31:
        word, exponent = word >> 1, exponent + 1
    return Multiplier(word, exponent) if exponent >= -31 else Multiplier(0, 0)


def rescale(source: QuantParams, target: QuantParams) -> Rescale:
    return Rescale(multiplier(source.unit / target.unit))


def add(a: QuantParams, b: QuantParams, target: QuantParams, sign: int = 1) -> Add:
    shift, common = 15 if is_wide(a, b) else 20, 2 * max(a.unit, b.unit)
    scale = multiplier(math.ldexp(common / target.unit, -shift))
    return Add(shift, multiplier(a.unit / common), multiplier(b.unit / common), sign, False, scale)


def squared_difference(a: QuantParams, b: QuantParams, target: QuantParams) -> Add:
    shift, common = 0 if is_wide(a, b) else 7, 2 * max(a.unit, b.unit)
    scale = multiplier(math.ldexp(common * common / target.unit, -2 * shift))
    return add(a, b, target, -1)._replace(left_shift=shift, is_squared=True, scale=scale)


def multiply(a: QuantParams, b: QuantParams, target: QuantParams) -> Multiply:
    return Multiply(multiplier(a.unit * b.unit / target.unit))


def prelu(source: QuantParams, slopes: QuantParams, target: QuantParams) -> LeakyRelu:
    return LeakyRelu(rescale(source, target).scale, multiply(source, slopes, target).scale, 1)


def mean(source: QuantParams, target: QuantParams) -> Mean:
    return Mean(rescale(source, target).scale)


def pool(source: QuantParams, target: QuantParams) -> Pool:
    return Pool(source.zero_point, rescale(source, target).scale)


def _leaky_relu(source: QuantParams, target: QuantParams, slope: float) -> LeakyRelu:
    negative = multiplier(source.unit * float(np.float32(abs(slope))) / target.unit)
    return LeakyRelu(rescale(source, target).scale, negative, -1 if slope < 0 else 1)


def _abs(source: QuantParams, target: QuantParams) -> LeakyRelu:
    scale = rescale(source, target).scale
    return LeakyRelu(scale, scale._replace(multiplier=-scale.multiplier), 1)


def _hard_swish(source: QuantParams, target: QuantParams) -> HardSwish:
    def short(ratio: np.float32) -> Multiplier:
        word, exponent = multiplier(ratio)
        return Multiplier(min(word + (1 << 15) >> 16, (1 << 15) - 1), exponent)

    fine = single(source.unit) / np.float32(128)
    return HardSwish(short(fine / np.float32(3 / 32768)), short(fine / single(target.unit)))


def _concatenated(source: QuantParams, target: QuantParams) -> Lookup:
    """A part of a uint8 concatenation is rescaled in float32, from codes that still hold their zero point."""
    ratio, steps = single(source.unit) * (np.float32(1) / single(target.unit)), inputs_of(source)
    exact = (steps + source.zero_point).astype(np.float32) * ratio + np.float32(-source.zero_point) * ratio
    return _direct(source, target, exact)


def table_inputs(source: QuantParams) -> Array:
    """The float32 numbers at which `table` needs its function: every input, or each interval's ends and middle."""
    scale, first = single(source.unit), source.format.low - source.zero_point
    if source.format.bits < WIDE_BITS:
        return np.asarray(scale * inputs_of(source).astype(np.float32))
    return _knots(scale * np.float32(first), scale * np.float32(first + (1 << WIDE_BITS) - 1))


def _knots(first: np.floating, last: np.floating) -> Array:
    step = (last - first) / _INTERVALS
    ends = first + np.arange(_INTERVALS + 1, dtype=step.dtype) * step
    return np.concatenate([ends, ends[:-1] + step / 2, [last]])


def _interpolated(exact: Array) -> Array:
    """The entries for results at `_knots`. Each is moved by half the error in the middle of its interval."""
    ends, middles = exact[: _INTERVALS + 1], exact[_INTERVALS + 1 : -1]
    starts = _rounded(ends[:-1])
    errors = _rounded((ends[1:] + starts) / 2) - _rounded(middles)
    return np.append(starts - _rounded(errors / 2), _rounded(exact[-1:]))


def _direct(source: QuantParams, target: QuantParams, steps: Array) -> Lookup:
    return Lookup(source.format.low - source.zero_point, False, _entries(_rounded(steps), target))


def _entries(steps: Array, target: QuantParams) -> tuple[int, ...]:
    low, high = (end - target.zero_point for end in (target.format.low, target.format.high))
    return tuple(np.clip(steps.astype(np.int64), low, high).tolist())


def table(source: QuantParams, target: QuantParams, exact: Array) -> Lookup:
    """Program any function. `exact` has its float32 results for `table_inputs`."""
    scale = single(target.unit)
    if source.format.bits < WIDE_BITS:
        return _direct(source, target, exact * (np.float32(1) / scale))
    # LiteRT takes the 65,535 steps of the output's range for 65,536.
    steps = exact * (np.float32(65536) / (scale * np.float32(32767) + scale * np.float32(32768)))
    entries = _entries(_interpolated(np.clip(steps, -_FAR, _FAR)), target)
    return Lookup(source.format.low - source.zero_point, True, entries)


def _rsqrt(source: QuantParams, target: QuantParams) -> Rsqrt | Lookup:
    if is_wide(source):
        x, largest = table_inputs(source), np.float32(32767) * single(target.unit)
        return table(source, target, np.where(x > 0, np.float32(1) / np.sqrt(np.where(x > 0, x, 1)), largest))
    ratio = 1 / float(np.sqrt(single(source.unit)) * single(target.unit))
    return Rsqrt(multiplier(ratio), target.format.high - target.zero_point)


@cache
def _sigmoid_entries() -> tuple[int, ...]:
    """Each entry is moved by half the error that interpolation would have beside it. The last is all ones."""
    exact = np.array([65536 / (1 + math.exp(-i / 24)) for i in range(-1, 256)])
    return *np.rint(exact[1:-1] - np.diff(exact, 2) / 16).astype(int).tolist(), 0xFFFF


def _sigmoid(source: QuantParams, is_tanh: bool) -> Sigmoid:
    # LiteRT takes a scale within 0.001 octaves of these powers of two for that power.
    octaves = math.log2(source.unit) + 12
    if abs(octaves - round(octaves)) < 1e-3 and round(octaves) in (0, int(is_tanh)):
        return Sigmoid(3 << round(octaves), 0, is_tanh, _sigmoid_entries())
    ratio, shift = source.unit * 4096 * 3, 0
    while ratio <= 32767 / 2 and shift <= 30:
        ratio, shift = 2 * ratio, shift + 1
    return Sigmoid(int(ratio), shift, is_tanh, _sigmoid_entries())


_BY_NAME: dict[str, Callable[[QuantParams, QuantParams], Pointwise]] = {
    "abs": _abs,
    "hardswish": _hard_swish,
    "rsqrt": _rsqrt,
    "concatenate": _concatenated,
}


def has_kernel(name: str, source: QuantParams) -> bool:
    """Whether TFLite has arithmetic of its own for a function. Any other is read from a `table`."""
    return name in (*_BY_NAME, "leaky_relu", "sigmoid", "tanh") and not (name == "hardswish" and is_wide(source))


def function(name: str, slope: float, source: QuantParams, target: QuantParams, floats: Function) -> Pointwise:
    """Program a function that has a kernel of its own. Only `leaky_relu` has a slope."""
    if name == "leaky_relu":
        return _leaky_relu(source, target, slope)
    if name in _BY_NAME:
        return _BY_NAME[name](source, target)
    if is_wide(source):
        return _sigmoid(source, name == "tanh")
    x, one = table_inputs(source), np.float32(1)
    return table(source, target, floats("tanh", x) if name == "tanh" else one / (one + floats("exp", -x)))


def fixed_target(name: str, source: QuantParams) -> QuantParams:
    """The quantization that TFLite prescribes for the results of `softmax`, `sigmoid` and `tanh`."""
    if is_wide(source):
        return QuantParams.whole(IntegerFormat(WIDE_BITS), 2.0**-15)
    fmt = IntegerFormat(NARROW_BITS, source.format.signed)
    return (
        QuantParams.whole(fmt, 2.0**-7, fmt.low + 128) if name == "tanh" else QuantParams.whole(fmt, 2.0**-8, fmt.low)
    )


@cache
def _softmax_entries() -> tuple[int, ...]:
    exp = np.array([math.exp(x) for x in _knots(np.float64(-10), np.float64(0))])
    inverse = 1 / (1 + _knots(np.float64(0), np.float64(1)))
    entries = np.concatenate([_interpolated(x * 32768) for x in (exp, inverse)])
    return tuple(np.minimum(entries, 32767).astype(int).tolist())


def softmax(source: QuantParams, target: QuantParams) -> Softmax8 | Softmax16:
    if is_wide(source):
        return Softmax16(multiplier(source.unit / (10 / 65535)), _softmax_entries())
    scale = multiplier(min(math.ldexp(source.unit, 26), 2**31 - 1))
    return Softmax8(scale, int(math.ldexp(31, 26 - scale.exponent)), target.format.bits)

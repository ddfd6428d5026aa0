"""Repeatable float functions: float64 steps in a fixed order, with no math library, rounded once to float32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from hwsim.arith.arrays import Array
from hwsim.arith.buffers import aligned, flat
from hwsim.arith.jit import inlined, kernel
from hwsim.arith.series import (
    ANGLE_LIMIT,
    COS,
    ERF,
    ERFC,
    EXP,
    EXP_LIMIT,
    GELU_TANH,
    HALF_PI,
    LN_2,
    LOG,
    LOG2_E,
    SIN,
    SQRT_HALF,
    TINY,
)
from hwsim.arith.threads import over_rows

FUNCTIONS = ("exp", "log", "sigmoid", "tanh", "erf", "sin", "cos", "silu", "gelu", "gelu_tanh")
_EXP, _LOG, _SIGMOID, _TANH, _ERF, _SIN, _COS, _SILU, _GELU, _GELU_TANH = range(len(FUNCTIONS))
# Adding this leaves a small number, rounded to a whole one, in the low bits of the sum.
_ROUNDER = 1.5 * 2.0**52


def _reinterpret(typing_context: Any, x: Any) -> Any:
    """The bits of a float64 as an int64, or the reverse."""
    result = types.int64 if x == types.float64 else types.float64
    return result(x), lambda context, builder, _, values: builder.bitcast(values[0], context.get_value_type(result))


def _unrolled_horner(typing_context: Any, coefficients: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[1].type(0.0)
        for power in reversed(range(len(coefficients))):
            result = builder.fadd(builder.fmul(result, values[1]), builder.extract_value(values[0], power))
        return result

    return types.float64(coefficients, types.float64), generate


def _add_quads(typing_context: Any, row: Any, quads: Any) -> Any:
    """Four running sums in float64, over a contiguous row. LLVM would not put them in one vector by itself."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data, doubles = context.make_array(row)(context, builder, values[0]).data, ir.VectorType(ir.DoubleType(), 4)
        start = builder.bitcast(data, ir.VectorType(context.get_value_type(row.dtype), 4).as_pointer())
        sums = cgutils.alloca_once_value(builder, doubles([0.0] * 4))
        with cgutils.for_range(builder, values[1]) as loop:
            quad = builder.load(builder.gep(start, [loop.index]), align=1)
            builder.store(builder.fadd(builder.load(sums), builder.fpext(quad, doubles)), sums)
        lanes = [builder.extract_element(builder.load(sums), ir.IntType(32)(lane)) for lane in range(4)]
        return cgutils.pack_array(builder, lanes)

    return (types.UniTuple(types.float64, 4)(row, types.int64), generate) if row.layout == "C" else None


_bits = intrinsic(_reinterpret)
_quad_sums = intrinsic(_add_quads)
_horner = intrinsic(_unrolled_horner)


@inlined
def _exp(x: float) -> Any:
    x = EXP_LIMIT if x > EXP_LIMIT else x
    x = -EXP_LIMIT if x < -EXP_LIMIT else x
    rounded = x * LOG2_E + _ROUNDER
    return _horner(EXP, x - (rounded - _ROUNDER) * LN_2) * _bits((_bits(rounded) + 1023) << 52)


@inlined
def _log(x: float) -> Any:
    if not x > 0 or x == np.inf:
        return -np.inf if x == 0 else (x if x > 0 else np.nan)
    octaves = (_bits(x) - _bits(SQRT_HALF)) >> 52
    fraction = _bits(_bits(x) - (octaves << 52))
    ratio = (fraction - 1.0) / (fraction + 1.0)
    return ratio * _horner(LOG, ratio * ratio) + octaves * LN_2


@inlined
def _sigmoid(x: float) -> Any:
    return 1.0 / (1.0 + _exp(-x))


@inlined
def _erfc(x: float) -> Any:
    t = 1.0 / (1.0 + 0.5 * abs(x))
    tail = t * _exp(_horner(ERFC, t - 0.5) - x * x)
    return 2.0 - tail if x < 0 else tail


@inlined
def _sine(x: float, quarter_turns: int) -> Any:
    if not abs(x) <= ANGLE_LIMIT:
        return np.nan
    quarters = int(np.rint(x / HALF_PI[0]))
    x = x - quarters * HALF_PI[0] - quarters * HALF_PI[1]
    quadrant = quarters + quarter_turns
    value = _horner(COS, x * x) if quadrant & 1 else x * _horner(SIN, x * x)
    return -value if quadrant & 2 else value


@inlined
def _apply(function: int, x: float) -> Any:
    if function == _GELU:
        return 0.5 * x * _erfc(-x * SQRT_HALF)
    if function == _GELU_TANH:
        return x * _sigmoid(x * _horner(GELU_TANH, x * x))
    if function == _SILU:
        return x * _sigmoid(x)
    if function == _SIGMOID:
        return _sigmoid(x)
    if function == _TANH:
        return x if abs(x) < TINY else 2.0 * _sigmoid(2.0 * x) - 1.0
    if function == _ERF:
        return x * _horner(ERF, x * x) if abs(x) < 0.5 else 1.0 - _erfc(x)
    if function == _EXP:
        return _exp(x)
    return _log(x) if function == _LOG else _sine(x, int(function == _COS))


@inlined
def _map(function: int, x: Array, out: Array) -> None:
    for i in range(len(x)):
        out[i] = _apply(function, np.float64(x[i]))


@kernel
def elementwise(function: int, x: Array, out: Array) -> None:
    # A loop vectorizes only if its function is a constant; these are the ones that networks spend time in.
    if function == _GELU:
        _map(_GELU, x, out)
    elif function == _SILU:
        _map(_SILU, x, out)
    elif function == _TANH:
        _map(_TANH, x, out)
    else:
        _map(function, x, out)


@kernel
def look_up(table: Array, places: Array, out: Array) -> None:
    for i in range(len(places)):
        out[i] = table[places[i]]


@inlined
def _total(row: Array) -> Any:
    count = len(row)
    s0, s1, s2, s3 = _quad_sums(row, count // 4)
    left = count % 4
    s0 += row[count - left] if left > 0 else 0.0
    s1 += row[count - left + 1] if left > 1 else 0.0
    s2 += row[count - 1] if left > 2 else 0.0
    return (s0 + s1) + (s2 + s3)


@kernel
def totals(x: Array, scratch: Array, out: Array) -> None:
    for row in range(len(x)):
        out[row, 0] = _total(x[row])


@inlined
def _ordered(pattern: Any) -> Any:
    """Turn a float32's bits into an integer in the floats' order, or back. Unlike floats, their maximum vectorizes."""
    return np.int32(pattern ^ np.int32(pattern >> 31) & 0x7FFFFFFF)


@inlined
def _largest(row: Array) -> Any:
    """A NaN may count as the largest or not."""
    most = _ordered(np.float32(-np.inf).view(np.int32))
    for i in range(len(row)):
        most = max(most, _ordered(np.float32(row[i]).view(np.int32)))
    return np.float64(np.int32(_ordered(most)).view(np.float32))


@inlined
def _is_masked(row: Array) -> bool:
    unmasked = 0
    for i in range(len(row)):
        unmasked += row[i] != -np.inf
    return not unmasked


@kernel
def softmax(x: Array, scratch: Array, out: Array) -> None:
    """It takes as many rows at once as the scratch holds, so that short ones fill the vectors of `_exp` too."""
    cols = x.shape[1]
    at_once = len(scratch) // max(cols, 1)
    for first in range(0, len(x), at_once):
        count = min(at_once, len(x) - first)
        for index in range(count):
            row, powers = x[first + index], scratch[index * cols :]
            largest = _largest(row)
            for i in range(cols):
                powers[i] = row[i] - largest
        for i in range(count * cols):
            scratch[i] = _exp(scratch[i])
        for index in range(count):
            powers, result = scratch[index * cols : (index + 1) * cols], out[first + index]
            reciprocal = 1.0 / _total(powers)
            is_masked = np.isnan(reciprocal) and _is_masked(x[first + index])
            for i in range(cols):
                result[i] = 0.0 if is_masked else powers[i] * reciprocal


@kernel
def normalize(x: Array, scratch: Array, out: Array, epsilon: float, weight: Array, bias: Array) -> None:
    """Then it multiplies by the weight and adds the bias in float32, unless they are empty."""
    squares = scratch[: x.shape[1]]
    for index in range(len(x)):
        row, result = x[index], out[index]
        mean = _total(row) / len(row)
        for i in range(len(row)):
            squares[i] = (row[i] - mean) * (row[i] - mean)
        reciprocal = 1.0 / np.sqrt(_total(squares) / len(row) + epsilon)
        for i in range(len(row)):
            y = np.float32((row[i] - mean) * reciprocal)
            y = y * weight[i] if len(weight) else y
            result[i] = y + bias[i] if len(bias) else y


def apply_function(name: str, x: Array) -> Array:
    """Apply one of `FUNCTIONS` to a float32 array, on all threads."""
    number, source, out = FUNCTIONS.index(name), flat(x), aligned(x.size, np.float32)
    over_rows(lambda first, end: elementwise(number, source[first:end], out[first:end]), x.size, 4)
    return out.reshape(x.shape)

"""Operations on plain arrays and numbers: floats off the array, shapes, indices and masks, and moves of elements.

numpy does only what IEEE 754 defines to the bit. Everything else goes to our own kernels.
"""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, reduce
from importlib import import_module
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hwsim.arith.arrays import Array, with_axes
from hwsim.arith.buffers import memory_order, padded
from hwsim.errors import DataError, OperandError
from hwsim.formats import QTensor, get_format
from hwsim.graph.step import Step
from hwsim.reference import floats


def _scalar_power(base: float, exponent: float) -> float:
    """Python's ** would call the math library."""
    if isinstance(base, int) and isinstance(exponent, int) and exponent >= 0:
        return int(base**exponent)
    if (2 * exponent) % 1:
        return floats.exp(exponent * floats.log(base))
    return float(Fraction(base) ** math.floor(exponent)) * (math.sqrt(base) if exponent % 1 else 1)


SCALAR: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "and_": operator.and_,
    "or_": operator.or_,
    "pow": _scalar_power,
    "sym_not": operator.not_,
    "sym_max": max,
    "sym_min": min,
    "sym_float": float,
    "sym_int": int,
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
}


def _divide(x: Array, y: Array, rounding: str | None = None) -> Array:
    if rounding is None:
        return np.asarray(x / y)
    if rounding == "floor":
        return np.asarray(x // y)
    return np.asarray(np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y)


def round_to_format(x: Array, scale: Any, name: str, largest: Any, rounding: str) -> Array:
    """Divide by the scale, round to the format, and multiply again, all in float32."""
    fmt = get_format(name)
    return np.asarray(
        fmt.decode(fmt.encode(np.clip(x / scale, -largest, largest), rounding)).astype(np.float32) * scale
    )


# These first take their arrays and numbers to the result's type, as torch does.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha: x + (y if alpha.item() == 1 else alpha * y),
    "sub": lambda x, y, alpha: x - (y if alpha.item() == 1 else alpha * y),
    "mul": np.multiply,
    "div": _divide,
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "round_to_float16": lambda x: x.astype(np.float16),
    "round_to_bfloat16": lambda x: x.astype(import_module("ml_dtypes").bfloat16),  # It is slow to import.
    "round_to_format": round_to_format,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "clamp": np.clip,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "bitwise_not": np.invert,
    "cast": lambda x: x,
}


def _slice_scatter(x: Array, part: Array, axis: int, start: int | None, end: int | None, stride: int) -> Array:
    out = x.copy()
    out[(slice(None),) * (axis % x.ndim) + (slice(start, end, stride),)] = part
    return out


def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    """Write or add the values in the order of the indices, so that of two writes to one place the later one stays."""
    out = x.copy()
    places: Any = tuple(slice(None) if index is None else index for index in indices)
    if accumulate:
        np.add.at(out, places, values)
    else:
        out[tuple(np.ascontiguousarray(at) if np.ndim(at) else at for at in places)] = np.array(values, order="C")
    return out


def _axes(given: int | Sequence[int] | None) -> tuple[int, ...] | None:
    return tuple(np.atleast_1d(given).tolist()) if given is not None and np.size(given) else None


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axes=None, keepdims=False: function(x, axis=_axes(axes), keepdims=keepdims)


# These take their arguments as they are; only the result is converted.
OTHERS: dict[str, Callable[..., Any]] = {
    **{name: SCALAR[name] for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_not", "isnan", "isinf", "where")},
    "amax": _reduction(np.max),
    "amin": _reduction(np.min),
    "any": _reduction(np.any),
    "all": _reduction(np.all),
    "argmax": lambda x, axis, keepdims: np.argmax(x, axis, keepdims=keepdims),
    "argmin": lambda x, axis, keepdims: np.argmin(x, axis, keepdims=keepdims),
    "cumsum": np.cumsum,
    "cat": np.concatenate,
    "full": np.full,
    "arange": np.arange,
    "slice_scatter": _slice_scatter,
    "index_put": _index_put,
}


_dtype_named = cache(np.dtype)


def plain(step: Step, function: str, dtype: str, *arguments: Any) -> Array:
    wanted, given = _dtype_named(dtype), list(arguments)
    if (compute := ARITHMETIC.get(function)) is None:
        return np.asarray(OTHERS[function](*given), wanted)
    for at, x in enumerate(arguments):
        if not (x.dtype is wanted if type(x) is np.ndarray else x is None or isinstance(x, str)):
            given[at] = np.asarray(x).astype(wanted)
    return np.asarray(compute(*given), wanted)


def scalar(step: Step, function: str, *arguments: Any) -> Any:
    return SCALAR[function](*arguments)


def size(step: Step, x: Any, axis: int | None) -> int:
    return int(math.prod(x.shape) if axis is None else x.shape[axis])


def require(step: Step, holds: bool, message: str) -> None:
    if not holds:
        raise OperandError(f"the model does not take inputs of this shape: {message}")


def function(step: Step, name: str, x: Array) -> Array:
    return step.backend.function(name, x.astype(np.float32, copy=False))


def power(step: Step, base: Array | float, exponent: Array | float, dtype: str) -> Array:
    """Compute small whole and half powers by multiplication, and others as exp(exponent·log(base))."""
    x = np.asarray(base, dtype)
    if isinstance(exponent, int | float) and abs(exponent) <= 16 and (2 * exponent) % 1 == 0:
        factors = ([np.sqrt(x)] if exponent % 1 else []) + [x] * int(abs(exponent))
        out = reduce(np.multiply, factors) if factors else np.ones_like(x)
        return np.asarray(1 / out if exponent < 0 else out, dtype)
    y = np.asarray(exponent, dtype)
    if x.dtype.kind != "f":
        return np.asarray(x**y)
    magnitude = np.where(y == 0, 1, function(step, "exp", np.asarray(y * function(step, "log", np.abs(x)))))
    return np.asarray(magnitude * np.where(x < 0, np.where(y % 1, np.nan, 1 - 2 * (y % 2)), 1), dtype)


def softmax(step: Step, x: Array, axis: int) -> Array:
    if axis in (-1, x.ndim - 1) and x.ndim:
        return step.backend.softmax(x)
    return np.moveaxis(step.backend.softmax(np.moveaxis(x, axis, -1)), -1, axis)


def top_indices(step: Step, x: QTensor | Array, count: int, axis: int, largest: bool) -> Array:
    """The indices of the `count` largest or smallest elements, in order. Of equal ones, the lower index comes first.

    NaN counts as the largest value, as in torch.
    """
    rows = np.moveaxis(x.stored if isinstance(x, QTensor) else x, axis, -1)
    if count > rows.shape[-1]:
        raise OperandError(f"it selects {count} of only {rows.shape[-1]} elements")
    if largest:
        order = rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1]
    else:
        order = np.argsort(rows, kind="stable")
    return np.asarray(np.moveaxis(order[..., :count], -1, axis), np.int64)


def layer_norm(step: Step, x: Array, axes: int, weight: Array | None, bias: Array | None, epsilon: float) -> Array:
    """Normalize over the last `axes` axes; then multiply and add in float32."""
    rows = x.reshape(*x.shape[:-axes], math.prod(x.shape[-axes:]))
    if any(one is not None and one.shape != x.shape[-axes:] for one in (weight, bias)):
        raise OperandError(f"its weight or bias does not have the shape {x.shape[-axes:]} that it normalizes")
    return step.backend.normalize(rows, epsilon, weight, bias).reshape(x.shape)


def _along(x: Array, axis: int, index: Any) -> Array:
    return np.asarray(x[(slice(None),) * (axis % x.ndim) + (index,)])


def _unsqueeze(x: Array, axis: int) -> Array:
    return x[(slice(None),) * (axis % (x.ndim + 1)) + (None,)]


def _expand(x: Array, sizes: Sequence[int], implicit: bool) -> Array:
    own = with_axes(x, len(sizes)).shape
    return np.broadcast_to(x, [have if want == -1 else want for have, want in zip(own, sizes, strict=True)])


def _squeeze(x: Array, axes: int | Sequence[int] | None = None) -> Array:
    listed = range(x.ndim) if axes is None else np.atleast_1d(axes).tolist()
    return x.squeeze(tuple(axis for axis in listed if x.ndim and x.shape[axis] == 1))


def _gather(x: Array, axis: int, index: Array, sparse_grad: bool) -> Array:
    corner = tuple(slice(None if i == axis % x.ndim else n) for i, n in enumerate(index.shape))
    return np.take_along_axis(x[corner], index, axis)


def _embedding(table: Array, ids: Array, *training_options: Any) -> Array:
    if ids.size and not 0 <= ids.min() <= ids.max() < len(table):
        raise DataError(f"ids from {ids.min()} to {ids.max()} do not all lie in a table of {len(table)} rows")
    return np.asarray(table[ids])


def _unfold(x: Array, axis: int, size: int, stride: int) -> Array:
    return _along(sliding_window_view(x, size, axis), axis % x.ndim, slice(None, None, stride))


def pad(x: Array, amounts: Sequence[int], value: float) -> Array:
    """`amounts` begins with the last axis. Negative ones crop."""
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    kept = tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(x.shape, pairs, strict=True))
    x, pairs = x[kept], [(max(before, 0), max(after, 0)) for before, after in pairs]
    order, back = memory_order(x)
    return padded(x.transpose(order), [pairs[axis] for axis in order], np.asarray(value, x.dtype)).transpose(back)


# These only move elements, so they serve codes and floats alike. Their arguments are as in torch.
MOVES: dict[str, Callable[..., Array]] = {
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, axes: x.transpose(axes),
    "transpose": lambda x, first, second: x.swapaxes(first, second),
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "expand": _expand,
    "slice": lambda x, axis, start, end, stride: _along(x, axis, slice(start, end, stride)),
    "select": _along,
    "flip": lambda x, axes: np.flip(x, tuple(axes)),
    "roll": lambda x, shifts, axes: np.roll(x, tuple(shifts), tuple(axes) or None),
    "repeat": np.tile,
    "index": lambda x, indices: x[tuple(slice(None) if index is None else index for index in indices)],
    "index_select": lambda x, axis, index: x.take(np.atleast_1d(index), axis),
    "gather": _gather,
    "embedding": _embedding,
    "diagonal": np.diagonal,
    "unfold": _unfold,
    "pad": pad,
}

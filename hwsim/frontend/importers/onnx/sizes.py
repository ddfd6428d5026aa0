"""Arithmetic on shapes. It stays out of tensors, so that torch.export sees each length as a symbol."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch

from hwsim.arith.arrays import Array
from hwsim.frontend.importers.onnx.files import numpy_type
from hwsim.frontend.importers.onnx.layout import slices
from hwsim.frontend.importers.onnx.nodes import OnnxNode, operator

_MOST_LENGTHS = 64


def _as_array(lengths: Any) -> Array:
    """Lengths as an array, which is int64 as soon as no symbol is left in it."""
    array = np.asarray(lengths, object if isinstance(lengths, list | torch.SymInt) else None)
    if array.dtype == object and not any(isinstance(length, torch.SymInt) for length in array.flat):
        return array.astype(np.int64)
    return array


@operator("Shape", "start end", keeps_codes=True)
def _shape(node: OnnxNode) -> Array:
    return _as_array(list(node.tensor().shape)[node.get("start", 0) : node.get("end")])


@operator("Size", keeps_codes=True)
def _size(node: OnnxNode) -> Array:
    return _as_array(node.tensor().numel())


def _cast(node: OnnxNode, x: Array) -> Array | None:
    return x if x.dtype == object and numpy_type(node["to"]) in (np.int32, np.int64) else None


def _divide(node: OnnxNode, x: Array, y: Array) -> Any:
    if x.dtype.kind == "f":
        return x / y
    if (y == 0).any():
        raise ZeroDivisionError("it divides an integer by zero")
    # ONNX cuts toward zero, and // rounds down.
    return x // y if (x >= 0).all() and (y > 0).all() else np.sign(x) * np.sign(y) * (abs(x) // abs(y))


def _filled(node: OnnxNode, shape: Array) -> Array | None:
    if shape.dtype == object or shape.size > 1 or shape.sum() > _MOST_LENGTHS:
        return None
    return np.full(shape.tolist(), node.get("value", np.zeros(1, np.float32)).reshape(()))


def _reshape(node: OnnxNode, x: Array, shape: Array) -> Array | None:
    return None if shape.dtype == object or 0 in shape else x.reshape(shape.tolist())


def _squeeze(node: OnnxNode, x: Array, *_: Array) -> Array:
    axes = node.numbers(1, "axes")
    return x.squeeze(tuple(axes) if axes else None)


def _product(node: OnnxNode, x: Array, *_: Array) -> Any:
    if x.ndim != 1 or node.get("noop_with_empty_axes"):
        return None
    return x.prod(keepdims=bool(node.get("keepdims", 1)))


def _extreme(of_symbols: Callable[..., Any], of_numbers: Callable[..., Any]) -> Callable[..., Any]:
    def run(node: OnnxNode, *parts: Array) -> Any:
        return reduce(np.frompyfunc(of_symbols, 2, 1) if any(x.dtype == object for x in parts) else of_numbers, parts)

    return run


_ON_LENGTHS: dict[str, Callable[..., Any]] = {
    "Identity": lambda node, x: x,
    "Cast": _cast,
    "Gather": lambda node, x, indices: x.take(indices.astype(np.int64), node.get("axis", 0)),
    "Slice": lambda node, x, *_: x[slices(node, x.shape)],
    "Concat": lambda node, *parts: np.concatenate(parts, node["axis"]),
    "Unsqueeze": lambda node, x, *_: np.expand_dims(x, tuple(node.numbers(1, "axes"))),
    "Squeeze": _squeeze,
    "Reshape": _reshape,
    "ConstantOfShape": _filled,
    "Add": lambda node, x, y: x + y,
    "Sub": lambda node, x, y: x - y,
    "Mul": lambda node, x, y: x * y,
    "Div": _divide,
    "Mod": lambda node, x, y: None if node.get("fmod") else x % y,
    "Neg": lambda node, x: -x,
    "Abs": lambda node, x: abs(x),
    "Floor": lambda node, x: np.floor(x),
    "Ceil": lambda node, x: np.ceil(x),
    "Sqrt": lambda node, x: np.sqrt(x),
    "Min": _extreme(torch.sym_min, np.minimum),
    "Max": _extreme(torch.sym_max, np.maximum),
    "Equal": lambda node, x, y: x == y,
    "Where": lambda node, condition, x, y: np.where(condition, x, y),
    "ReduceProd": _product,
}


def on_lengths(node: OnnxNode) -> Array | None:
    """The node's result, if it only works on a few known numbers."""
    known = [value for value in node.values if value is not None]
    if node.step.op not in _ON_LENGTHS or not all(
        isinstance(x, np.ndarray) and x.ndim <= 1 and x.size <= _MOST_LENGTHS for x in known
    ):
        return None
    with np.errstate(all="ignore"):
        result = _ON_LENGTHS[node.step.op](node, *known)
    return None if result is None else _as_array(result)

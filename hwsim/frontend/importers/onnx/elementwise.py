"""Operators on single elements, casts and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

from hwsim.frontend.importers.onnx.files import numpy_type
from hwsim.frontend.importers.onnx.layout import flatten
from hwsim.frontend.importers.onnx.nodes import MICROSOFT, OnnxNode, Value, code_range, operator, torch_type
from hwsim.frontend.network import dtype_name
from hwsim.frontend.quantizers import round_to_bfloat16, round_to_float16

_WITHOUT_SETTINGS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.bitwise_and,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Div": lambda x, y: x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc"),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "IsNaN": lambda x: x != x,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Mean": lambda *parts: reduce(torch.add, parts) / len(parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mish": functional.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.bitwise_not,
    "Or": torch.bitwise_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.bitwise_xor,
    f"{MICROSOFT}.BiasGelu": lambda x, bias: functional.gelu(x + bias),
    f"{MICROSOFT}.FastGelu": lambda *parts: functional.gelu(reduce(torch.add, parts), approximate="tanh"),
    f"{MICROSOFT}.Gelu": functional.gelu,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceLogSum": lambda x, axes, keep: x.sum(axes, keep).log(),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceL2": lambda x, axes, keep: (x * x).sum(axes, keep).sqrt(),
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": lambda x, axes, keep: reduce(lambda y, axis: y.prod(axis, keep), sorted(axes, reverse=True), x),
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
}
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
HALVES = {TensorProto.FLOAT16: round_to_float16, TensorProto.BFLOAT16: round_to_bfloat16}


def _apply(function: Callable[..., Tensor], node: OnnxNode) -> Tensor:
    return function(*node.tensors())


def _reduce(function: Callable[..., Tensor], node: OnnxNode) -> Tensor:
    x, axes, keep = node.tensor(), node.numbers(1, "axes"), bool(node.get("keepdims", 1))
    if not axes and node.get("noop_with_empty_axes"):
        x, axes, keep = x.unsqueeze(0), [0], False
    return function(x, [axis % x.ndim for axis in axes or range(x.ndim)], keep).to(x.dtype)


def _place_of(function: Callable[..., Tensor], node: OnnxNode) -> Tensor:
    node.choice("select_last_index", 0)
    return function(node.tensor(), node.get("axis", 0), bool(node.get("keepdims", 1)))


def _along_axis(function: Callable[..., Tensor], node: OnnxNode) -> Tensor:
    """Before opset 13, the softmaxes take all axes from theirs on as one."""
    x, is_old = node.tensor(), node.step.opset < 13
    axis = node.get("axis", 1 if is_old else -1) % x.ndim
    return function(flatten(node), -1).reshape(x.shape) if is_old and axis < x.ndim - 1 else function(x, axis)


for _op, _function in _WITHOUT_SETTINGS.items():
    operator(_op, "broadcast")(partial(_apply, _function))
for _op, _function in _REDUCTIONS.items():
    operator(_op, "axes keepdims noop_with_empty_axes")(partial(_reduce, _function))
operator("ArgMax", "axis keepdims select_last_index", keeps_codes=True)(partial(_place_of, torch.argmax))
operator("ArgMin", "axis keepdims select_last_index", keeps_codes=True)(partial(_place_of, torch.argmin))
operator("Softmax", "axis")(partial(_along_axis, torch.softmax))
operator("LogSoftmax", "axis")(partial(_along_axis, torch.log_softmax))
operator("Mod", "fmod")(lambda node: (torch.fmod if node.get("fmod") else torch.remainder)(*node.tensors()))
operator("LeakyRelu", "alpha")(lambda node: functional.leaky_relu(node.tensor(), node.get("alpha", 0.01)))
operator("Elu", "alpha")(lambda node: functional.elu(node.tensor(), node.get("alpha", 1.0)))
operator("Celu", "alpha")(lambda node: functional.celu(node.tensor(), node.get("alpha", 1.0)))


@operator("Selu", "alpha gamma")
def _selu(node: OnnxNode) -> Tensor:
    return functional.elu(node.tensor(), node.get("alpha", _SELU_ALPHA)) * float(node.get("gamma", _SELU_GAMMA))


@operator("ThresholdedRelu", "alpha")
def _thresholded_relu(node: OnnxNode) -> Tensor:
    x = node.tensor()
    return torch.where(x > node.get("alpha", 1.0), x, 0)


@operator("PRelu")
def _parametric_relu(node: OnnxNode) -> Tensor:
    """Before opset 7, a list of slopes runs along the channels."""
    x, slope = node.tensors()
    if node.step.opset < 7 and slope.ndim == 1:
        slope = slope.reshape(-1, *[1] * (x.ndim - 2))
    return torch.where(x < 0, x * slope, x)


@operator("Gelu", "approximate")
def _gelu(node: OnnxNode) -> Tensor:
    return functional.gelu(node.tensor(), approximate=node.choice("approximate", "none", "tanh"))


def _swish(default: float, node: OnnxNode) -> Tensor:
    x, alpha = node.tensor(), node.get("alpha", default)
    return functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


operator("Swish", "alpha")(partial(_swish, 1.0))
operator(f"{MICROSOFT}.QuickGelu", "alpha")(partial(_swish, 1.702))


@operator("HardSigmoid", "alpha beta")
def _hard_sigmoid(node: OnnxNode) -> Tensor:
    return torch.clamp(node.tensor() * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1)


def _number_if_known(node: OnnxNode, index: int) -> Any:
    """The lowering recognizes a clamp or a power by plain numbers."""
    value = node.values[index] if node.has(index) else None
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else node.optional(index)


@operator("Clip", "max min")
def _clip(node: OnnxNode) -> Tensor:
    x, low, high = node.tensor(), node.get("min", _number_if_known(node, 1)), node.get("max", _number_if_known(node, 2))
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return x.clamp(node.optional(1), node.optional(2))
    low, high = (None if end is None or abs(end) == math.inf else end for end in (low, high))
    return x if low is None and high is None else x.clamp(low, high)


@operator("Pow", "broadcast")
def _power(node: OnnxNode) -> Tensor:
    x = node.tensor()
    exponent = _number_if_known(node, 1) if node.tensor(1).ndim <= x.ndim else node.tensor(1)
    return torch.pow(x, exponent).to(x.dtype)


@operator("CumSum", "exclusive reverse")
def _cumulative_sum(node: OnnxNode) -> Tensor:
    node.choice("exclusive", 0)
    node.choice("reverse", 0)
    x = node.tensor()
    return x.cumsum(node.number(1)).to(x.dtype)


@operator("Cast", "to saturate round_mode")
def _cast(node: OnnxNode) -> Value:
    """torch holds several ONNX types in wider ones, so their rounding and wrapping are spelled out."""
    value, dtype = node.value(0), numpy_type(node["to"])
    if isinstance(value, np.ndarray) and value.dtype != object:
        wide = value if value.dtype.kind in "fiub" else value.astype(np.int8)
        with np.errstate(all="ignore"):
            return wide.astype(helper.tensor_dtype_to_np_dtype(node["to"])).astype(dtype)
    x = node.tensor()
    if node["to"] in HALVES:
        rounded: Tensor = HALVES[node["to"]](x.float())
        return rounded
    held = torch_type(dtype)
    if dtype.kind in "fb" or dtype.itemsize == 8 or dtype_name(held) == dtype.name:
        return x.to(held)
    low, high = code_range(dtype)
    if x.is_floating_point():  # ONNX's tests give 0 for a float that is out of range.
        return torch.where((x > low - 1) & (x < high + 1), x, 0).to(held)
    return ((x.long() - low).remainder(high - low + 1) + low).to(held)


@operator("CastLike", "saturate round_mode")
def _cast_like(node: OnnxNode) -> Tensor:
    """CastLike gets here only where ONNX cannot infer the type, as after an operator of another domain."""
    return node.tensor().to(node.tensor(1).dtype)

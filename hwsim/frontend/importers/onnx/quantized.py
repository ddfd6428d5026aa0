"""QuantizeLinear, DequantizeLinear, and the QLinear operators as float ones between those two."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.frontend.importers.onnx.files import numpy_type
from hwsim.frontend.importers.onnx.layers import WINDOW, convolution, gemm
from hwsim.frontend.importers.onnx.nodes import (
    MICROSOFT,
    OPERATORS,
    Codes,
    OnnxNode,
    as_tensor,
    code_range,
    operator,
)
from hwsim.frontend.quantizers import dequantize_per_channel, dequantize_per_tensor, on_grid


def checked_scale(scale: Array) -> Array:
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise ModelError("it has a scale that is not a positive, finite number")
    return scale


def only(values: Array, what: str) -> Any:
    """An activation's one scale or zero point."""
    if (values != values.flat[0]).any():
        raise ModelError(f"it gives an activation a {what} for each channel, which no inputs.granularity offers")
    return values.flat[0].item()


def _parameters(node: OnnxNode, index: int) -> tuple[Array, Array]:
    """The scale at an index, and the zero point after it."""
    scale = checked_scale(node.array(index))
    return scale, node.array(index + 1).astype(np.int64) if node.has(index + 1) else np.zeros(scale.shape, np.int64)


def _channel_axis(node: OnnxNode, shape: Any, scale: Array) -> int:
    """Blocks that span their axis are channels."""
    if not node.get("block_size"):
        return int(node.get("axis", 1 if len(shape) > 1 else 0)) % len(shape)
    axis = int(np.argmax(scale.shape))
    if scale.size != shape[axis] or scale.size != scale.shape[axis]:
        raise ModelError(f"block_size={node['block_size']} is not supported: scales must be by tensor or by channel")
    return axis


def _quantized(node: OnnxNode, x: Tensor, index: int, dtype: np.dtype[Any]) -> Codes:
    """Quantize x with the scale and the zero point from `index` on. A zero point's type overrides `dtype`."""
    scales, zeros = _parameters(node, index)
    scale, zero = only(scales, "scale"), only(zeros, "zero point")
    dtype = node.array(index + 1).dtype if node.has(index + 1) else dtype
    return Codes.nearest(x, scale, zero, dtype)


def _constant(codes: Tensor, scale: Array, zero: Array, axis: int) -> Any:
    if scale.size == zero.size == 1:
        return dequantize_per_tensor(codes, scale.item(), zero.item())
    scales, zeros = (as_tensor(np.broadcast_to(x.reshape(-1), codes.shape[axis])) for x in (scale, zero))
    return dequantize_per_channel(codes, scales, zeros, axis % codes.ndim)


def dequantized(node: OnnxNode, index: int, axis: int = 0) -> Any:
    """The codes at an index, by the scale and the zero point after them. `axis` has a constant's channels."""
    x, (scales, zeros) = node.value(index), _parameters(node, index + 1)
    if isinstance(x, np.ndarray):
        return _constant(node.tensor(index), scales, zeros, axis)
    scale, zero = only(scales, "scale"), only(zeros, "zero point")
    if isinstance(x, Codes) and (x.scale, x.zero_point) == (scale, zero):
        return x.floats
    codes = node.tensor(index)
    limits = torch.iinfo(codes.dtype)
    dtype = node.array(index + 2).dtype if node.has(index + 2) else None
    low, high = (limits.min, limits.max) if dtype is None else code_range(dtype)
    return on_grid((codes.float() - zero) * scale, scale, zero, low, high)


def _quantize(node: OnnxNode) -> Codes | Array:
    x, dtype = node.value(0), numpy_type(node["output_dtype"]) if node.get("output_dtype") else np.dtype(np.uint8)
    if not isinstance(x, np.ndarray):
        return _quantized(node, node.tensor(), 1, dtype)
    (scale, zero), dtype = _parameters(node, 1), node.array(2).dtype if node.has(2) else dtype
    shape = [1] * x.ndim
    if scale.size > 1:
        shape[_channel_axis(node, x.shape, scale)] = -1
    codes = np.rint(x / scale.reshape(shape)).astype(np.float64) + zero.reshape(shape)
    return np.asarray(codes.clip(*code_range(dtype))).astype(np.int64).astype(dtype)


def _dequantize(node: OnnxNode) -> Any:
    x, scale = node.value(0), node.array(1)
    is_by_channel = isinstance(x, np.ndarray) and scale.size > 1
    return dequantized(node, 0, _channel_axis(node, node.array(0).shape, scale) if is_by_channel else 0)


for _domain in ("", f"{MICROSOFT}."):
    operator(f"{_domain}QuantizeLinear", "axis block_size output_dtype saturate")(_quantize)
    operator(f"{_domain}DequantizeLinear", "axis block_size output_dtype")(_dequantize)


def _like_its_input(node: OnnxNode, y: Tensor, index: int, source: int = 0) -> Codes:
    x = node.value(source)
    dtype = np.dtype(str(x.dtype).removeprefix("torch.")) if isinstance(x, Tensor) else x.dtype
    return _quantized(node, y, index, dtype)


def _bias(node: OnnxNode, index: int) -> Any:
    """The bias as floats. Its int32 codes are in units of the product of the operands' scales."""
    if not node.has(index):
        return None
    scale = node.array(1).reshape(-1) * node.array(4).reshape(-1) * np.float32(node.get("alpha", 1))
    return _constant(node.tensor(index), scale, np.zeros(1, np.int64), -1)


@operator("QLinearConv", f"{WINDOW} group")
def _convolution(node: OnnxNode) -> Codes:
    return _like_its_input(node, convolution(node.on(dequantized(node, 0), dequantized(node, 3), _bias(node, 8))), 6)


@operator("QLinearMatMul")
def _matmul(node: OnnxNode) -> Codes:
    return _like_its_input(node, dequantized(node, 0, -2) @ dequantized(node, 3, -1), 6)


@operator(f"{MICROSOFT}.QGemm", "alpha transA transB")
def _gemm(node: OnnxNode) -> Codes | Tensor:
    y = gemm(node.on(dequantized(node, 0), dequantized(node, 3, 0 if node.get("transB") else 1), _bias(node, 6)))
    return _like_its_input(node, y, 7) if node.has(7) else y


def _between_quantizers(op: str, operands: int, node: OnnxNode) -> Codes:
    """Each operand has three inputs, and the result's scale and zero point follow them."""
    floats = [dequantized(node, 3 * index) for index in range(operands)]
    plain = replace(node, step=replace(node.step, opset=node.get("opset", node.step.opset)))
    if node.get("channels_last"):
        y = OPERATORS[op].run(plain.on(floats[0].movedim(-1, 1))).movedim(1, -1)
    else:
        y = OPERATORS[op].run(plain.on(*floats))
    return _like_its_input(node, y, 3 * operands)


for _op, _operands, _attributes in (
    ("Add", 2, ""),
    ("Mul", 2, ""),
    ("Sigmoid", 1, ""),
    ("LeakyRelu", 1, "alpha"),
    ("Softmax", 1, "axis opset"),
    ("GlobalAveragePool", 1, "channels_last"),
    ("AveragePool", 1, f"{WINDOW} ceil_mode count_include_pad channels_last"),
):
    operator(f"{MICROSOFT}.QLinear{_op}", _attributes)(partial(_between_quantizers, _op, _operands))


@operator(f"{MICROSOFT}.QLinearConcat", "axis")
def _concatenate(node: OnnxNode) -> Codes:
    parts = [dequantized(node, index) for index in range(2, len(node.values), 3)]
    return _like_its_input(node, torch.cat(parts, node["axis"]), 0, source=2)


@operator(f"{MICROSOFT}.QLinearWhere")
def _where(node: OnnxNode) -> Codes:
    return _like_its_input(node, torch.where(node.tensor(), dequantized(node, 1), dequantized(node, 4)), 7, source=1)

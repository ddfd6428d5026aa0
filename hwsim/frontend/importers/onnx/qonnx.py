"""The operators of QONNX and FINN: quantizers, thresholds, and layers with their channels last."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import ModelProto
from torch import Tensor
from torch.nn import functional

from hwsim.arith.arrays import Array
from hwsim.errors import ModelError
from hwsim.frontend.importers.interpreter import pad_with
from hwsim.frontend.importers.onnx.nodes import OPERATORS, QONNX, OnnxNode, OnnxStep, as_tensor, operator
from hwsim.frontend.importers.onnx.quantized import checked_scale, only
from hwsim.frontend.quantizers import dequantize_per_tensor, on_grid

QUANTIZERS = (f"{QONNX}.Quant", f"{QONNX}.IntQuant", f"{QONNX}.BipolarQuant")
CHANNELS_LAST = f"{QONNX}.channels_last"
_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm", f"{CHANNELS_LAST}.Conv")
_ANNOTATED_TYPES = {"BIPOLAR": (1, True, False), "BINARY": (1, False, False), "TERNARY": (2, True, True)}
"""Bits, signed and narrow for FINN's data types, other than INTn and UINTn."""
_WIDEST_ANNOTATED = 16
# A threshold's rank implies its layout where it states none.
_LAYOUTS = {2: "NC", 3: "NWC"}

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "ROUND": torch.round,
    "HALF_EVEN": torch.round,
    "FLOOR": torch.floor,
    "CEIL": torch.ceil,
    "DOWN": torch.trunc,
    "ROUND_TO_ZERO": torch.trunc,
    "UP": lambda x: x.sign() * x.abs().ceil(),
    "HALF_UP": lambda x: x.sign() * (x.abs() + 0.5).floor(),
    "HALF_DOWN": lambda x: x.sign() * (x.abs() - 0.5).ceil(),
    "DPU": lambda x: torch.where((x < 0) & (x - x.floor() == 0.5), x.ceil(), x.round()),
}


def _rounding(node: OnnxNode, default: str) -> Callable[[Tensor], Tensor]:
    mode = node.get("rounding_mode", default).upper()
    if mode not in _ROUNDINGS:
        raise ModelError(f"rounding_mode={mode!r} is not supported")
    return _ROUNDINGS[mode]


def _bits(node: OnnxNode, index: int) -> int:
    bits = np.unique(node.array(index))
    if bits.size != 1 or bits[0] not in range(1, 33):
        raise ModelError(f"its bit width must be one whole number from 1 to 32, not {bits[:4].tolist()}")
    return int(bits[0])


def _code_range(bits: int, signed: bool, narrow: bool) -> tuple[int, int]:
    return (narrow - (1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1 - narrow)


def _qonnx_range(node: OnnxNode, bits: int) -> tuple[int, int]:
    return _code_range(bits, node.get("signed", 1), node.get("narrow", 0))


def _is_bipolar(node: OnnxNode) -> bool:
    """QONNX reads one signed bit as ±1."""
    return node.step.op.endswith("BipolarQuant") or (_bits(node, 3) == 1 and bool(node.get("signed", 1)))


def _zero_point(node: OnnxNode) -> Array:
    zero = node.array(2) if node.has(2) else np.zeros(())
    if (zero != np.rint(zero)).any():
        raise ModelError("its zero point is no integer, so no code stands for 0")
    return zero.astype(np.int64)


def as_stored_codes(node: OnnxNode) -> tuple[OnnxStep, list[Array]]:
    """For a quantizer of a constant, the DequantizeLinear that gives the same, and its inputs."""
    x, scale, zero = node.array(0), checked_scale(node.array(1)), _zero_point(node)
    if not np.isfinite(x).all():
        raise ModelError("its constant holds NaN or infinity")
    steps = np.asarray(x / scale + zero.astype(np.float32))
    if _is_bipolar(node):
        codes, (low, high) = np.where(steps >= 0, 1, -1), (-1, 1)
    else:
        low, high = _qonnx_range(node, _bits(node, 3))
        codes = _rounding(node, "ROUND")(torch.from_numpy(steps)).double().numpy()
    codes = codes.clip(low, high)
    codes = np.asarray(codes, np.int8 if -128 <= codes.min() <= codes.max() < 128 else np.int64)
    shape = np.broadcast_shapes(scale.shape, zero.shape, (1,) * codes.ndim)
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(axes) > 1:
        raise ModelError(f"it has scales of shape {shape}; they must be by tensor or by channel")
    step = replace(node.step, op="DequantizeLinear", attributes={"axis": axes[0] if axes else 0})
    return step, [codes, *(np.broadcast_to(part, shape).flatten() for part in (scale, zero))]


def _qonnx_quantize(node: OnnxNode) -> Tensor:
    x, scale, zero = node.tensor(), only(checked_scale(node.array(1)), "scale"), only(_zero_point(node), "zero point")
    if _is_bipolar(node):
        return on_grid(torch.where(x >= -zero * scale, 1.0 - zero, -1.0 - zero) * scale, scale, zero, -1, 1)
    low, high = _qonnx_range(node, _bits(node, 3))
    if (rounded := _rounding(node, "ROUND")) is not torch.round:
        return on_grid((rounded(x / scale + zero) - zero) * scale, scale, zero, low, high)
    return on_grid(x, scale, zero, low, high, zero_point_first=True)


for _op in QUANTIZERS:
    operator(_op, "narrow rounding_mode signed")(_qonnx_quantize)


@operator(f"{QONNX}.Trunc", "narrow rounding_mode signed")
def _truncate(node: OnnxNode) -> Tensor:
    """Drops low bits. The first version has no output scale, keeps the input's, and does not clamp."""
    scale: Any = only(checked_scale(node.array(1)), "scale")
    if _zero_point(node).any():
        raise ModelError("a zero point is not supported here")
    if node.has(5):
        result_scale = only(checked_scale(node.array(4)), "scale")
        dropped, (low, high) = round(np.log2(result_scale / scale)), _qonnx_range(node, _bits(node, 5))
    else:
        result_scale, bits = scale, _bits(node, 4)
        dropped, low, high = _bits(node, 3) - bits, -(1 << bits - 1), (1 << bits) - 1
    # Ties are common here, so they are settled on whole numbers and not by a division of scales.
    codes = _rounding(node, "FLOOR")((node.tensor() / scale).round() * 2.0**-dropped)
    return on_grid(codes * result_scale, result_scale, 0, low, high)


def threshold_unit(step: OnnxStep) -> float | None:
    """The scale of which all of a MultiThreshold's results are multiples: half a step for ±1. None if there is none."""
    scale, bias = abs(step.attributes.get("out_scale", 1.0)), step.attributes.get("out_bias", 0.0)
    return next((unit for unit in (scale, scale / 2) if unit and np.float32(bias / unit) % 1 == 0), None)


@operator(f"{QONNX}.MultiThreshold", "data_layout out_bias out_dtype out_scale")
def _multi_threshold(node: OnnxNode) -> Tensor:
    """Count the thresholds of its channel that each element reaches, by a binary search."""
    x, thresholds = node.tensor(), np.sort(node.array(1).astype(np.float32))
    channels, most = thresholds.shape
    axis = (node.get("data_layout") or _LAYOUTS.get(x.ndim, "NC")).find("C")
    axis = 1 if axis < 0 else axis
    if channels not in (1, *x.shape[axis : axis + 1]):
        raise ModelError(f"it has thresholds for {channels} channels, and an input of shape {tuple(x.shape)}")
    bits, shape = most.bit_length(), (-1, *[1] * (x.ndim - 1 - axis))
    table = np.pad(thresholds, [(0, 0), (0, (1 << bits) - most)], constant_values=np.inf)
    half = 1 << bits - 1
    count = (x >= as_tensor(table[:, half - 1].reshape(shape))) * half
    for stride in (half >> done for done in range(1, bits)):
        rows = as_tensor(np.arange(channels).reshape(shape))
        count = count + (x >= as_tensor(table[:, stride - 1 :])[rows, count]) * stride
    scale, bias = node.get("out_scale", 1.0), node.get("out_bias", 0.0)
    y: Tensor = count.float() * scale + bias
    if (unit := threshold_unit(node.step)) is None:
        return y
    return on_grid(y, unit, 0, *sorted(round(end / unit) for end in (bias, most * scale + bias)))


def _with_channels_last(op: str, node: OnnxNode) -> Tensor:
    """A convolution's filters have their channels last too."""
    moved = [node.tensor(index).movedim(-1, 1) for index in range(2 if op == "Conv" else 1)]
    y: Tensor = OPERATORS[op].run(node.on(*moved, *node.values[len(moved) :]))
    return y.movedim(1, -1)


for _name, _op in (
    *((f"{CHANNELS_LAST}.{op}", op) for op in ("Conv", "MaxPool", "BatchNormalization")),
    (f"{QONNX}.MaxPoolNHWC", "MaxPool"),
):
    OPERATORS[_name] = replace(OPERATORS[_op], run=partial(_with_channels_last, _op))
operator(f"{QONNX}.DebugMarker", "export_debug_name", keeps_codes=True)(lambda node: node.value(0))


@operator(f"{QONNX}.Im2Col", "depthwise dilations input_shape kernel_size pad_amount pad_value stride")
def _patches(node: OnnxNode) -> Tensor:
    """Each output pixel holds its window, by row, column and channel."""
    pads = node.get("pad_amount", [0] * 4)
    x = pad_with(node.tensor(), [*pads[:2], 0], [*pads[2:], 0], node.get("pad_value", 0))
    windows = zip((1, 2), node["kernel_size"], node["stride"], node.get("dilations", [1, 1]), strict=True)
    for axis, size, stride, dilation in windows:
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(3, -1).flatten(3)


@operator(f"{QONNX}.XnorPopcountMatMul")
def _matching_bits(node: OnnxNode) -> Tensor:
    """The product of ±1 counts matches less mismatches, and the two counts add up to k."""
    x, bits = node.tensor(), node.array(1)
    signs = dequantize_per_tensor(as_tensor(np.where(bits > 0, 1, -1).astype(np.int8)), 1.0, 0)
    matches: Tensor = (on_grid(x * 2 - 1, 1.0, 0, -1, 1) @ signs + x.shape[-1]) * 0.5
    return matches


@operator(f"{QONNX}.QuantAvgPool2d", "data_layout ibits kernel obits signed stride")
def _shifted_sum(node: OnnxNode) -> Tensor:
    """Each window's sum loses as many low bits as it takes to fit `obits`."""
    axis, size, bits = node.choice("data_layout", "NCHW", "NHWC").index("C"), node["kernel"], node["obits"]
    sums = functional.avg_pool2d(node.tensor().movedim(axis, 1), size, node["stride"], divisor_override=1)
    dropped = max(((2 ** min(node["ibits"], 32) - 1) * size * size).bit_length() - bits, 0)
    low, high = _qonnx_range(node, min(bits, 32))
    return on_grid((sums.round() * 2.0**-dropped).floor(), 1.0, 0, low, high).movedim(1, axis)


def with_annotated_codes(
    model: ModelProto, steps: Sequence[OnnxStep], constants: dict[str, Array]
) -> Iterator[OnnxStep]:
    """FINN stores integers as floats, with their type in an annotation. Such inputs and weights get a quantizer."""
    types = {
        entry.tensor_name: pair.value
        for entry in model.graph.quantization_annotation
        for pair in entry.quant_parameter_tensor_names
        if pair.key == "finn_datatype"
    }
    makers = {name: step for step in steps for name in step.outputs if name}
    for step in steps:
        inputs = list(step.inputs)
        for index, name in enumerate(inputs[: 2 * (step.op in _LAYERS)] if types else ()):
            source = _moved_from(name, makers)
            coding = None if source in makers else _coding(types.get(source, ""), constants.get(source))
            if coding is None:
                continue
            inputs[index], (bits, signed, narrow) = f"{name}\0codes", coding
            settings = {
                f"{name}\0{role}": np.array(x, np.float32) for role, x in (("unit", 1), ("zero", 0), ("bits", bits))
            }
            if not settings.keys() <= constants.keys():
                constants.update(settings)
                reads, attributes = (name, *settings), {"signed": signed, "narrow": narrow}
                yield replace(step, op=QUANTIZERS[0], inputs=reads, outputs=(inputs[index],), attributes=attributes)
        yield replace(step, inputs=tuple(inputs))


def weight_names(steps: Sequence[OnnxStep]) -> set[str]:
    """The tensors that become a layer's right operand."""
    makers = {name: step for step in steps for name in step.outputs if name}
    return {_moved_from(name, makers) for step in steps if step.op in _LAYERS for name in step.inputs[1:2]}


def _moved_from(name: str, makers: Mapping[str, OnnxStep]) -> str:
    """The tensor of whose elements this one is a selection."""
    while (step := makers.get(name)) and step.inputs and _only_moves(step):
        name = step.inputs[0]
    return name


def _only_moves(step: OnnxStep) -> bool:
    is_padded_with_zeros = step.op == f"{QONNX}.Im2Col" and not step.attributes.get("pad_value")
    return is_padded_with_zeros or step.op in ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def _coding(annotation: str, values: Array | None) -> tuple[int, bool, bool] | None:
    """Bits, signed and narrow. None for a float type, or for weights that the annotation does not describe."""
    coding = _ANNOTATED_TYPES.get(annotation)
    if found := re.fullmatch(r"(U?)INT([1-9]\d?)", annotation):
        coding = (int(found[2]), not found[1], False) if annotation != "INT1" else None
    if coding is None or coding[0] > _WIDEST_ANNOTATED:
        return None
    low, high = _code_range(*coding)
    levels = [-1, 1] if annotation == "BIPOLAR" else np.arange(low, high + 1)
    return coding if values is None or np.isin(values, levels).all() else None

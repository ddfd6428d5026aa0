"""Convolutions, matrix products, pools, reductions and elementwise operators, in torch's terms."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tflite
import torch
from torch import Tensor
from torch.nn import functional

from hwsim.errors import ModelError
from hwsim.frontend.importers.interpreter import pad_with
from hwsim.frontend.importers.tflite.nodes import (
    CLAMPS,
    Grid,
    Node,
    clamp,
    complete,
    computing,
    dequantized,
    moving,
    torch_type,
)

_WIDEST_PADDING = 1 << 12


def channels_first(x: Tensor) -> Tensor:
    if x.ndim != 4:
        raise ModelError(f"it needs tensors of 4 axes, not {x.ndim}")
    return x.permute(0, 3, 1, 2)


def channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _pair(node: Node, height: str, width: str) -> list[int]:
    if min(node[height], node[width]) < 1:
        raise ModelError(f"its {height} and {width} must be positive, not {node[height]} and {node[width]}")
    return [node[height], node[width]]


def _padding(node: Node, size: Sequence[int], spans: Sequence[int]) -> tuple[list[int], list[int]]:
    """The padding before and after each axis of an image. SAME puts the odd pixel last."""
    if node["Padding"] not in (tflite.Padding.SAME, tflite.Padding.VALID):
        raise ModelError("its padding is neither SAME nor VALID")
    axes = zip(size, spans, _pair(node, "StrideH", "StrideW"), strict=True)
    is_same = node["Padding"] == tflite.Padding.SAME
    totals = [max(int(span - 1 - (length - 1) % stride), 0) * is_same for length, span, stride in axes]
    if max(totals) > _WIDEST_PADDING:
        raise ModelError(f"its window needs {max(totals):,} pixels of padding; the limit is {_WIDEST_PADDING:,}")
    return [n // 2 for n in totals], [n - n // 2 for n in totals]


def _convolution_bias(node: Node, index: int, input_scale: float | None, channels: int) -> Tensor | None:
    """The bias's type tells the `tflite` preset which of LiteRT's two 16x8 kernels the file asks for."""
    if node.output.type != "int16" or input_scale is None:
        return node.bias(index, input_scale)
    is_short = node["QuantizedBiasType"] == tflite.TensorType.INT32
    if is_short and not node.has(index):
        return dequantized(torch.zeros(channels, dtype=torch.int32), np.array([input_scale]), np.zeros(1, int), 0)
    return node.bias(index, input_scale, dtype=torch.int32 if is_short else torch.int64)


@computing("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(node: Node) -> Tensor:
    x, stored = channels_first(node.tensor()), node.weights()
    filters = channels_first(stored) if node.operator.op == "CONV_2D" else stored.permute(3, 0, 1, 2)
    dilations = _pair(node, "DilationHFactor", "DilationWFactor")
    spans = [(n - 1) * dilation + 1 for n, dilation in zip(filters.shape[2:], dilations, strict=True)]
    before, after = _padding(node, x.shape[2:], spans)
    if before != after:
        x, before = pad_with(x, before, after), [0, 0]
    bias = _convolution_bias(node, 2, node.scale(), len(filters))
    strides, groups = _pair(node, "StrideH", "StrideW"), max(x.shape[1] // filters.shape[1], 1)
    return channels_last(torch.conv2d(x, filters, bias, strides, before, dilations, groups))


@computing("TRANSPOSE_CONV")
def _transposed_convolution(node: Node) -> Tensor:
    """Zeros go between the input's pixels, and an ordinary convolution with the mirrored filters follows."""
    x, filters, size = node.tensor(2), channels_first(node.tensor(1)), node.numbers(0)[1:3]
    strides, kernel = _pair(node, "StrideH", "StrideW"), filters.shape[2:]
    cropped = _padding(node, size, kernel)[0]
    for axis, stride in enumerate(strides, 1):
        if stride > 1:
            ends = [0] * (3 - axis)
            spread = pad_with(x.unsqueeze(axis + 1), [0, *ends], [stride - 1, *ends])
            x = spread.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    before = [k - 1 - n for k, n in zip(kernel, cropped, strict=True)]
    after = [wanted + n - length for wanted, n, length in zip(size, cropped, x.shape[1:3], strict=True)]
    x = pad_with(channels_first(x), before, after)
    return channels_last(torch.conv2d(x, filters.flip(2, 3), _convolution_bias(node, 3, node.scale(2), len(filters))))


@computing("FULLY_CONNECTED")
def _fully_connected(node: Node) -> Tensor:
    if node["WeightsFormat"]:
        raise ModelError("shuffled weights are not supported")
    x, weights = node.tensor(), node.weights()
    if weights.ndim != 2:
        raise ModelError(f"its weights need 2 axes, not {weights.ndim}")
    if not node["KeepNumDims"] and (x.ndim != 2 or x.shape[1] != weights.shape[1]):
        x = x.reshape(-1, weights.shape[1])
    return functional.linear(x, weights, node.bias(2, node.scale()))


@computing("BATCH_MATMUL")
def _matmul(node: Node) -> Tensor:
    a, b = (x.transpose(-1, -2) if node[key] else x for x, key in ((node.tensor(), "AdjX"), (node.weights(), "AdjY")))
    # A constant of two axes would turn the product into a fully-connected layer, which LiteRT rounds in another way.
    return a @ b if b.ndim > 2 else a @ b[None] if a.ndim > 2 else (a @ b[None]).squeeze(0)


@moving("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(node: Node) -> Tensor:
    """torch pads both sides alike. An odd pixel is its ceil_mode, or at stride 1 a first output too many."""
    x, strides = channels_first(node.tensor()), _pair(node, "StrideH", "StrideW")
    kernel = _pair(node, "FilterHeight", "FilterWidth")
    before, after = _padding(node, x.shape[2:], kernel)
    padding = [last if stride == 1 else first for first, last, stride in zip(before, after, strides, strict=True)]
    rounds_up = padding != after
    if node.operator.op == "MAX_POOL_2D":
        y = torch.max_pool2d(x, kernel, strides, padding, ceil_mode=rounds_up)
    else:
        y = functional.avg_pool2d(x, kernel, strides, padding, rounds_up, count_include_pad=False)
    if node.info().is_quantized:
        limits = Grid.of(node.output).clamped(*node.bounds)
        y = Grid.of(node.info())._replace(low=limits.low, high=limits.high).nearest(y)
    else:
        y = clamp(y, *node.bounds)
    return channels_last(y if padding == before else y[:, :, padding[0] - before[0] :, padding[1] - before[1] :])


def _reduction(reduce: Callable[..., Tensor], node: Node) -> Tensor:
    x = node.tensor()
    if any(not -x.ndim <= axis < x.ndim for axis in node.numbers(1)):
        raise ModelError(f"it reduces the axes {node.numbers(1)[:8]} of a tensor that has {x.ndim}")
    axes = sorted({axis % x.ndim for axis in node.numbers(1)})
    y = reduce(x, axes, bool(node["KeepDims"])) if axes else x
    return y if y.dtype == x.dtype else y.to(x.dtype)


def _product(x: Tensor, axes: Sequence[int], keeps_axes: bool) -> Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keeps_axes)
    return x


for _op, _reduce in {
    "MEAN": torch.mean,
    "SUM": torch.sum,
    "REDUCE_MAX": torch.amax,
    "REDUCE_MIN": torch.amin,
    "REDUCE_PROD": _product,
    "REDUCE_ANY": torch.any,
    "REDUCE_ALL": torch.all,
}.items():
    computing(_op)(partial(_reduction, _reduce))  # type: ignore[arg-type]


@complete("ARG_MAX", "ARG_MIN")
def _extreme_index(node: Node) -> Tensor:
    find = torch.argmax if node.operator.op == "ARG_MAX" else torch.argmin
    return find(node.integers(), node.array(1).item()).to(torch_type(node.output))


@complete("CAST")
def _cast(node: Node) -> Tensor:
    y = node.integers().to(torch_type(node.output))
    return Grid.of(node.output).from_integers(y) if node.output.is_quantized else y


@computing("SOFTMAX")
def _softmax(node: Node) -> Tensor:
    return torch.softmax(node.tensor() if node["Beta"] == 1 else node.tensor() * node["Beta"], -1)


def _squared_difference(a: Tensor, b: Tensor) -> Tensor:
    difference = a - b
    return difference * difference


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "ADD": operator.add,
    "SUB": operator.sub,
    "MUL": operator.mul,
    "DIV": lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"),
    "FLOOR_DIV": partial(torch.div, rounding_mode="floor"),
    "FLOOR_MOD": torch.remainder,
    "POW": torch.pow,
    "ADD_N": lambda first, *others: sum(others, first),
    "SQUARED_DIFFERENCE": _squared_difference,
    "PRELU": lambda x, alpha: torch.where(x >= 0, x, x * alpha),
    "LOGISTIC": torch.sigmoid,
    "HARD_SWISH": functional.hardswish,
    "ELU": functional.elu,
    "LOG_SOFTMAX": partial(torch.log_softmax, dim=-1),
    "L2_NORMALIZATION": lambda x: x / (x * x).sum(-1, keepdim=True).sqrt().clamp(min=1e-6),
    "SQUARE": lambda x: x * x,
    "SELECT_V2": torch.where,
    "SELECT": lambda test, a, b: torch.where(test.reshape(*test.shape, *[1] * (a.ndim - test.ndim)), a, b),
    "EQUAL": torch.eq,
    "QUANTIZE": lambda x: x,
    **{
        name.upper(): getattr(torch, name)
        for names in (
            "abs ceil cos exp floor log neg round rsqrt sign sin sqrt tanh maximum minimum zeros_like",
            "not_equal less less_equal greater greater_equal logical_and logical_or logical_not",
        )
        for name in names.split()
    },
}


@computing(*_ELEMENTWISE)
def _elementwise(node: Node) -> Tensor:
    scales = [node.run.tensors[i].scales for i in (*node.operator.inputs, *node.operator.outputs)]
    if (
        node["PotScaleInt16"]
        and node.output.type == "int16"
        and all(x.size and (np.frexp(x)[0] == 0.5).all() for x in scales)
    ):
        raise ModelError("the legacy int16 kernel for scales that are powers of two is not supported")
    return _ELEMENTWISE[node.operator.op](*node.tensors())


@computing("DEQUANTIZE")
def _dequantize(node: Node) -> Tensor:
    """Operators after it must not see the codes behind the floats, or they would run in integers."""
    if node.is_constant(0) or not node.info().is_quantized or node.operator.outputs[0] not in node.run.read:
        return node.tensor()
    grid = Grid.of(node.info())
    return (node.integers().float() - grid.zero_point) * grid.scale


computing("LEAKY_RELU")(lambda node: functional.leaky_relu(node.tensor(), node["Alpha"]))
computing("GELU")(lambda node: functional.gelu(node.tensor(), approximate="tanh" if node["Approximate"] else "none"))


@computing(*CLAMPS.keys() - {"NONE"})
def _relu(node: Node) -> Tensor:
    """On codes, the output's quantizer holds the upper bound."""
    low, high = node.bounds
    return clamp(node.tensor(), low, None if low == 0 and node.output.is_quantized else high)

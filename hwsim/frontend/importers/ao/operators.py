"""torch's quantized operators, each as the float operation that it rounds, and the levels that it rounds to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwsim.frontend.importers.ao.levels import Levels, dynamically_quantized
from hwsim.frontend.importers.ao.packed import Table, Weights


def _convolution(function: Callable[..., Tensor], dimensions: int, x: Tensor, packed: Weights) -> Tensor:
    weights = packed.values()
    # torch packs a 1-D convolution as one that is one pixel high.
    geometry = {key: x if key == "groups" else x[-dimensions:] for key, x in packed.geometry.items()}
    return function(x, weights.squeeze(2) if weights.ndim > dimensions + 2 else weights, packed.bias, **geometry)


def _linear(x: Tensor, packed: Weights) -> Tensor:
    return functional.linear(x, packed.values(), packed.bias)


def _dynamic_linear(x: Tensor, packed: Weights, reduce_range: bool = False) -> Tensor:
    return _linear(dynamically_quantized(x, 0, 127 if reduce_range and packed.can_reduce_range else 255), packed)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)


def _instance_norm(x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    return functional.group_norm(x, x.shape[1], weight, bias, eps)


def _embedding(table: Table, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    return functional.embedding(indices, table.weight)


_conv2d = partial(_convolution, functional.conv2d, 2)

# These take their arguments in the order of torch's schema, without the output's scale and zero point.
# prelu is left out: torch 2.13's kernel can scale positive inputs too, so there is no one result to follow.
RESCALING: dict[str, Callable[..., Tensor]] = {
    "conv1d": partial(_convolution, functional.conv1d, 1),
    "conv2d": _conv2d,
    "conv_transpose1d": partial(_convolution, functional.conv_transpose1d, 1),
    "conv_transpose2d": partial(_convolution, functional.conv_transpose2d, 2),
    "conv2d_add": lambda x, other, packed: _conv2d(x, packed) + other,
    "linear": _linear,
    "linear_leaky_relu": lambda x, packed, slope: functional.leaky_relu(_linear(x, packed), slope),
    "linear_tanh": lambda x, packed: _linear(x, packed).tanh(),
    "add": torch.add,
    "mul": torch.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    **dict.fromkeys(["batch_norm", "batch_norm1d", "batch_norm2d", "batch_norm3d"], _batch_norm),
    "layer_norm": functional.layer_norm,
    "group_norm": functional.group_norm,
    "instance_norm": _instance_norm,
    "hardswish": functional.hardswish,
    "leaky_relu": lambda x, slope, inplace: functional.leaky_relu(x, slope),
    "elu": torch.ops.aten.elu,
    "celu": torch.celu,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
}
RETURNING_FLOATS: dict[str, Callable[..., Tensor]] = {
    "linear_dynamic": _dynamic_linear,
    "embedding_byte": _embedding,
    "embedding_4bit": _embedding,
}


def _plus_number(x: Tensor, levels: Levels, number: float) -> tuple[Tensor, Levels]:
    """The number is rounded to whole steps. They move the zero point, and stretch the scale if that runs out."""
    scale, zero_point, low, high = levels
    steps = round(number / scale)
    wanted = zero_point - steps
    held = min(max(wanted, low), high)
    return x + steps * scale, levels.moved((high - low + abs(wanted - held)) / (high - low) * scale, held)


def _times_number(x: Tensor, levels: Levels, number: float) -> tuple[Tensor, Levels]:
    if number == 0:
        return x * 0, levels.moved(1, 0)
    zero_point = levels.zero_point if number > 0 else levels.high + levels.low - levels.zero_point
    return x * number, levels.moved(levels.scale * abs(number), zero_point)


WITH_A_NUMBER = {"add": _plus_number, "mul": _times_number}

# Ordinary functions and methods that take quantized tensors, by name.
KEEPING_CODES = {
    "reshape", "reshape_as", "view", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose",
    "t", "T", "mT", "movedim", "swapaxes", "expand", "expand_as", "repeat", "repeat_interleave", "flip", "narrow",
    "select", "index_select", "getitem", "chunk", "split", "unbind", "contiguous", "clone", "detach", "cpu", "to",
    "pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "dropout", "dropout1d", "dropout2d", "relu", "max_pool1d",
    "max_pool2d", "adaptive_max_pool2d", "max", "min",
}  # fmt: skip
KEEPING_LEVELS = {
    "avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "mean", "interpolate", "pad", "cat",
    "concat", "stack", "clamp", "clip", "hardtanh", "relu6", "leaky_relu", "threshold", "gelu", "masked_fill",
}  # fmt: skip
# The span of the results, and the share of it that lies below zero.
WITH_FIXED_LEVELS = {"sigmoid": (1, 0.0), "hardsigmoid": (1, 0.0), "tanh": (2, 0.5)}


def fixed_levels(name: str, given: Levels) -> Levels:
    (span, negative), count = WITH_FIXED_LEVELS[name], given.high - given.low + 1
    return given.moved(span / count, given.low + int(negative * count))

"""Operators that make tensors, or move or select their elements."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwsim.errors import ModelError
from hwsim.frontend.importers.interpreter import pad_from_itself, pad_with
from hwsim.frontend.importers.onnx.nodes import Codes, OnnxNode, Value, operator, torch_type

_FAR = (1 << 31) - 1
"""Exporters write "to the end" as the largest int32 or int64."""

operator("Identity", keeps_codes=True)(lambda node: node.value(0))
operator("Concat", "axis")(lambda node: torch.cat(node.tensors(), node["axis"]))
operator("Tile", keeps_codes=True)(lambda node: node.tensor().repeat(node.numbers(1)))


@operator("Dropout", "is_test ratio seed", keeps_codes=True)
def _dropout(node: OnnxNode) -> Tensor:
    if node.number(2) or not node.get("is_test", 1):
        raise ModelError("it is in training mode; export the model in eval mode")
    return node.tensor()


@operator("Reshape", "allowzero", keeps_codes=True)
def _reshape(node: OnnxNode) -> Tensor:
    x, shape = node.tensor(), node.numbers(1)
    if not node.get("allowzero"):
        shape = [x.shape[axis] if isinstance(n, int) and n == 0 else n for axis, n in enumerate(shape)]
    return x.reshape(shape)


@operator("Flatten", "axis", keeps_codes=True)
def flatten(node: OnnxNode) -> Tensor:
    x, axis = node.tensor(), node.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Transpose", "perm", keeps_codes=True)
def _transpose(node: OnnxNode) -> Tensor:
    x = node.tensor()
    return x.permute(node.get("perm", list(reversed(range(x.ndim)))))


@operator("Squeeze", "axes", keeps_codes=True)
def _squeeze(node: OnnxNode) -> Tensor:
    axes = node.numbers(1, "axes")
    return node.tensor().squeeze(axes) if axes else node.tensor().squeeze()


@operator("Unsqueeze", "axes", keeps_codes=True)
def _unsqueeze(node: OnnxNode) -> Tensor:
    x, axes = node.tensor(), node.numbers(1, "axes")
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Expand", keeps_codes=True)
def _expand(node: OnnxNode) -> Tensor:
    x = node.tensor()
    return x.expand(torch.broadcast_shapes(x.shape, node.numbers(1)))


def slices(node: OnnxNode, shape: Sequence[int]) -> tuple[slice, ...]:
    starts, ends = node.numbers(1, "starts"), node.numbers(2, "ends")
    axes, strides = node.numbers(3, "axes", range(len(starts))), node.numbers(4, default=[1] * len(starts))
    parts = [slice(None)] * len(shape)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        if stride < 0:  # ONNX moves a start that lies before the axis onto it, where Python takes nothing.
            start = max(start, -shape[axis])
        parts[axis] = slice(start, None if isinstance(end, int) and end >= _FAR and stride > 0 else end, stride)
    return tuple(parts)


@operator("Slice", "axes ends starts", keeps_codes=True)
def _slice(node: OnnxNode) -> Tensor:
    x = node.tensor()
    for axis, part in enumerate(slices(node, x.shape)):
        if part.step is not None and part.step < 0:
            last = x.shape[axis] - 1
            start, end, stride = part.indices(last + 1)
            x = torch.ops.aten.slice(x.flip(axis), axis, last - start, last - end, -stride)
        elif part.step is not None:
            x = torch.ops.aten.slice(x, axis, part.start, part.stop, part.step)
    return x


@operator("Split", "axis split num_outputs", keeps_codes=True, has_many_outputs=True)
def _split(node: OnnxNode) -> list[Tensor]:
    x, axis, count = node.tensor(), node.get("axis", 0), len(node.step.outputs)
    lengths = node.numbers(1, "split") or [(x.shape[axis] + count - 1) // count] * count
    return [torch.ops.aten.slice(x, axis, end - n, end) for n, end in zip(lengths, accumulate(lengths), strict=True)]


@operator("Gather", "axis", keeps_codes=True)
def _gather(node: OnnxNode) -> Tensor:
    x, indices = node.tensor(), node.value(1)
    axis = node.get("axis", 0) % x.ndim
    if isinstance(indices, np.ndarray) and indices.ndim == 0:
        return x.select(axis, indices.item())
    places: tuple[Any, ...] = (*[slice(None)] * axis, node.tensor(1).long())
    return x[places]


@operator("GatherElements", "axis", keeps_codes=True)
def _gather_elements(node: OnnxNode) -> Tensor:
    return node.tensor().gather(*_axis_and_indices(node))


def _axis_and_indices(node: OnnxNode) -> tuple[int, Tensor]:
    indices, axis = node.tensor(1).long(), node.get("axis", 0)
    return axis, torch.where(indices < 0, indices + node.tensor().shape[axis], indices)


@operator("Scatter", "axis")
@operator("ScatterElements", "axis reduction")
def _scatter_elements(node: OnnxNode) -> Tensor:
    scatter = torch.scatter_add if node.choice("reduction", "none", "add") == "add" else torch.scatter
    return scatter(node.tensor(), *_axis_and_indices(node), node.tensor(2))


@operator("ScatterND", "reduction")
def _scatter_nd(node: OnnxNode) -> Tensor:
    adds = node.choice("reduction", "none", "add") == "add"
    return node.tensor().index_put(node.tensor(1).long().unbind(-1), node.tensor(2), adds)


@operator("TopK", "axis k largest sorted", keeps_codes=True, has_many_outputs=True)
def _top(node: OnnxNode) -> list[Tensor]:
    """Of equal elements the first is taken, which torch's sort promises and its topk does not."""
    x, axis = node.tensor(), node.get("axis", -1)
    order = x.sort(dim=axis, descending=bool(node.get("largest", 1)), stable=True).indices
    indices = order.narrow(axis, 0, node.number(1, "k"))
    return [x.gather(axis, indices), indices]


@operator("OneHot", "axis")
def _one_hot(node: OnnxNode) -> Tensor:
    indices, depth, values = node.tensor().long()[..., None], int(node.number(1)), node.tensor(2)
    is_hot = torch.where(indices < 0, indices + depth, indices) == torch.arange(depth)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, node.get("axis", -1))


@operator("GatherND", "batch_dims", keeps_codes=True)
def _gather_nd(node: OnnxNode) -> Tensor:
    node.choice("batch_dims", 0)
    return node.tensor()[node.tensor(1).unbind(-1)]


@operator("DepthToSpace", "blocksize mode", keeps_codes=True)
def _depth_to_space(node: OnnxNode) -> Tensor:
    x, block = node.tensor(), node["blocksize"]
    samples, _, height, width = x.shape
    if node.choice("mode", "DCR", "CRD") == "DCR":
        x = x.reshape(samples, block, block, -1, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(samples, -1, block, block, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(samples, -1, height * block, width * block)


@operator("SpaceToDepth", "blocksize mode", keeps_codes=True)
def _space_to_depth(node: OnnxNode) -> Any:
    x, block = node.tensor(), node["blocksize"]
    x = x.unflatten(3, (-1, block)).unflatten(2, (-1, block))
    order = (3, 5, 1) if node.choice("mode", "DCR", "CRD") == "DCR" else (1, 3, 5)
    return x.permute(0, *order, 2, 4).flatten(1, 3)


@operator("Pad", "mode pads value")
def _pad(node: OnnxNode) -> Value:
    source, value = node.value(0), node.number(2, "value", 0)
    if isinstance(source, Codes):
        return source.with_floats(_padded(node, source.floats, (value - source.zero_point) * source.scale))
    return _padded(node, node.tensor(), value)


def _padded(node: OnnxNode, x: Tensor, value: float) -> Tensor:
    pads = node.numbers(1, "pads")
    before, after, axes = [0] * x.ndim, [0] * x.ndim, node.numbers(3, default=range(x.ndim))
    for axis, first, last in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[axis], after[axis] = first, last
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    if mode == "constant":
        return pad_with(x, before, after, value)
    # Negative pads crop first, so what they remove is not copied.
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        if min(first, last) < 0:
            x = x.narrow(axis, -min(first, 0), x.shape[axis] + min(first, 0) + min(last, 0))
    return pad_from_itself(x, [max(n, 0) for n in before], [max(n, 0) for n in after], mode)


@operator("Trilu", "upper")
def _triangle(node: OnnxNode) -> Tensor:
    x, diagonal = node.tensor(), node.number(1, default=0)
    return x.triu(diagonal) if node.get("upper", 1) else x.tril(diagonal)


@operator("ConstantOfShape", "value")
def _constant_of_shape(node: OnnxNode) -> Tensor:
    value = node.get("value", np.zeros(1, np.float32))
    return torch.full(node.numbers(0), value.item(), dtype=torch_type(value.dtype))


@operator("Range")
def _range(node: OnnxNode) -> Tensor:
    ends: list[Any] = [node.number(index) for index in range(3)]
    return torch.arange(*ends, dtype=torch_type(node.array(0).dtype))

"""Operators that move elements: reshapes, slices, padding, gathers and resizing."""

import math
from collections.abc import Sequence

import numpy as np
import tflite
import torch
from torch import Tensor

from hwsim.errors import ModelError
from hwsim.frontend.importers.interpreter import MAX_ELEMENTS, pad_from_itself, pad_with
from hwsim.frontend.importers.tflite.nodes import Grid, Node, complete, computing, moving, torch_type
from hwsim.frontend.importers.tflite.operators import channels_first, channels_last
from hwsim.frontend.integers.resize import resize_bilinear

complete("SHAPE")(lambda node: torch.tensor(node.shape(), dtype=torch_type(node.output)))
complete("RANK")(lambda node: torch.tensor(len(node.shape()), dtype=torch.int32))
complete("RANGE")(lambda node: torch.arange(*(node.array(i).item() for i in range(3)), dtype=torch_type(node.output)))
moving("FILL", source=1)(lambda node: node.tensor(1).expand(node.numbers(0)))
moving("BROADCAST_TO")(lambda node: node.tensor().expand(node.numbers(1)))
moving("TILE")(lambda node: node.tensor().repeat(node.numbers(1)))
moving("TRANSPOSE")(lambda node: node.tensor().permute(node.numbers(1)))
moving("EXPAND_DIMS")(lambda node: node.tensor().unsqueeze(node.array(1).item()))
computing("CONCATENATION")(lambda node: torch.cat(node.tensors(), node["Axis"]))
computing("PACK")(lambda node: torch.cat([x.unsqueeze(node["Axis"]) for x in node.tensors()], node["Axis"]))


@moving("UNPACK")
def _unpack(node: Node) -> list[Tensor]:
    if node.shape()[node["Axis"]] != len(node.operator.outputs):
        raise ModelError(f"it has {len(node.operator.outputs)} outputs for an axis of {node.shape()[node['Axis']]}")
    return [node.tensor().select(node["Axis"], index) for index in range(len(node.operator.outputs))]


def _reshaped(node: Node, shape: Sequence[int]) -> Tensor:
    """The samples of a batch take the place of a first length of 1."""
    if node.run.batch is None or node.number(0) not in node.run.shapes:
        return node.tensor().reshape(tuple(shape))
    return node.tensor().reshape(node.run.batch, *node.run.shapes[node.operator.outputs[0]][1:])


@moving("RESHAPE")
def _reshape(node: Node) -> Tensor:
    """Old files have the shape as an option, in which [0] stands for a scalar."""
    if node.has(1) and len(node.info(1).shape) == 1 and node.info(1).type == "int32":
        return _reshaped(node, node.numbers(1))
    return _reshaped(node, [] if node["NewShape"] in (0, [0]) else node["NewShape"])


@moving("SQUEEZE")
def _squeeze(node: Node) -> Tensor:
    shape = node.shape()
    dropped = [range(len(shape))[axis] for axis in node["SqueezeDims"] or ()]
    dropped = dropped or [axis for axis, length in enumerate(shape) if length == 1]
    return _reshaped(node, [length for axis, length in enumerate(shape) if axis not in dropped])


def _sliced(x: Tensor, axis: int, length: int, part: slice) -> Tensor:
    """An axis that is kept whole is left alone, so it may hold a batch."""
    kept = range(length)[part]
    if kept == range(length):
        return x
    if kept.step < 0:
        return x.flip(axis)[
            (slice(None),) * axis + (slice(length - 1 - kept.start, length - 1 - kept.stop, -kept.step),)
        ]
    return x[(slice(None),) * axis + (slice(kept.start, kept.stop, kept.step),)]


@moving("SLICE")
def _slice(node: Node) -> Tensor:
    x = node.tensor()
    for axis, (length, start, size) in enumerate(zip(node.shape(), node.numbers(1), node.numbers(2), strict=True)):
        if start < 0 or size < -1 or start + size > length:
            raise ModelError(f"it takes {size} elements from {start} on, of an axis of {length}")
        x = _sliced(x, axis, length, slice(start, None if size == -1 else start + size))
    return x


@moving("STRIDED_SLICE")
def _strided_slice(node: Node) -> Tensor:
    x, lengths, axis = node.tensor(), list(node.shape()), 0
    parts = list(zip(node.numbers(1), node.numbers(2), node.numbers(3), strict=True))
    for place, (start, end, stride) in enumerate(parts):
        masks = {
            name for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis") if node[f"{name}Mask"] >> place & 1
        }
        if "Ellipsis" in masks:
            later = sum(not node["NewAxisMask"] >> other & 1 for other in range(place + 1, len(parts)))
            axis, lengths = axis + len(lengths) - later, lengths[len(lengths) - later :]
        elif "NewAxis" in masks:
            x, axis = x.unsqueeze(axis), axis + 1
        elif "ShrinkAxis" in masks:
            x, lengths = x.select(axis, 0 if "Begin" in masks else start), lengths[1:]
        else:
            end = start + end if node["Offset"] else end
            part = slice(None if "Begin" in masks else start, None if "End" in masks else end, stride)
            x, axis = _sliced(x, axis, lengths.pop(0), part), axis + 1
    return x


def _split(x: Tensor, axis: int, sizes: Sequence[int], length: int) -> list[Tensor]:
    if sum(sizes) != length or min(sizes) < 0:
        raise ModelError(f"it cannot cut an axis of {length} into the lengths {sizes[:8]}")
    ends = np.cumsum([0, *sizes]).tolist()
    return [_sliced(x, axis % x.ndim, length, slice(*ends[at : at + 2])) for at in range(len(sizes))]


@moving("SPLIT", source=1)
def _split_evenly(node: Node) -> list[Tensor]:
    axis, count = node.array(0).item(), len(node.operator.outputs)
    return _split(node.tensor(1), axis, [node.shape(1)[axis] // count] * count, node.shape(1)[axis])


@moving("SPLIT_V")
def _split_by_sizes(node: Node) -> list[Tensor]:
    sizes, axis = node.numbers(1), node.array(2).item()
    length = node.shape()[axis]
    return _split(node.tensor(), axis, [length - 1 - sum(sizes) if n == -1 else n for n in sizes], length)


@moving("REVERSE_V2")
def _reverse(node: Node) -> Tensor:
    return node.tensor().flip([axis for axis in node.numbers(1) if node.shape()[axis] > 1])


def _paddings(node: Node, index: int) -> tuple[list[int], list[int]]:
    before, after = node.array(index).reshape(-1, 2).T.tolist()
    if min(*before, *after) < 0:
        raise ModelError("its padding is negative")
    return before, after


moving("PAD")(lambda node: pad_with(node.tensor(), *_paddings(node, 1)))


@computing("PADV2")
def _pad_with_a_value(node: Node) -> Tensor:
    info, value = node.info(2), node.array(2).item()
    value = (value - int(info.zero_points[0])) * float(info.scales[0]) if info.is_quantized else value
    return pad_with(node.tensor(), *_paddings(node, 1), value)


@moving("MIRROR_PAD")
def _mirror_pad(node: Node) -> Tensor:
    before, after = _paddings(node, 1)
    if any(max(ends) > length for *ends, length in zip(before, after, node.shape(), strict=True)):
        raise ModelError("its padding is wider than its input")
    mode = "reflect" if node["Mode"] == tflite.MirrorPadMode.REFLECT else "symmetric"
    return pad_from_itself(node.tensor(), before, after, mode)


@moving("GATHER")
def _gather(node: Node) -> Tensor:
    x, indices = node.tensor(), node.integers(1).long()
    axis, shared = range(x.ndim)[node["Axis"]], node["BatchDims"] + indices.ndim * (node["BatchDims"] < 0)
    if axis == 0 and not node.is_constant(0):
        node.keep_batch_size()
    if not shared:
        picked = x.index_select(axis, indices.reshape(-1))
    else:
        places = indices.reshape(*indices.shape[:shared], *[1] * (axis - shared), -1, *[1] * (x.ndim - 1 - axis))
        picked = x.gather(axis, places.expand(*x.shape[:axis], -1, *x.shape[axis + 1 :]))
    return picked.reshape(*x.shape[:axis], *indices.shape[shared:], *x.shape[axis + 1 :])


@moving("GATHER_ND")
def _gather_by_coordinates(node: Node) -> Tensor:
    node.keep_batch_size()
    indices = node.integers(1).long()
    return node.tensor()[tuple(indices.select(-1, axis) for axis in range(indices.shape[-1]))]


@moving("EMBEDDING_LOOKUP", source=1)
def _embedding(node: Node) -> Tensor:
    return torch.embedding(node.tensor(1), node.integers().long())


@moving("SPACE_TO_DEPTH")
def _space_to_depth(node: Node) -> Tensor:
    (samples, height, width, depth), size = node.tensor().shape, node["BlockSize"]
    blocks = node.tensor().reshape(samples, height // size, size, width // size, size * depth)
    return blocks.transpose(2, 3).flatten(3)


@moving("DEPTH_TO_SPACE")
def _depth_to_space(node: Node) -> Tensor:
    (samples, height, width, depth), size = node.tensor().shape, node["BlockSize"]
    rows = node.tensor().reshape(samples, height, width, size, depth // size).transpose(2, 3)
    return rows.reshape(samples, height * size, width * size, depth // size**2)


@moving("SPACE_TO_BATCH_ND")
def _space_to_batch(node: Node) -> Tensor:
    blocks, (before, after) = node.numbers(1), _paddings(node, 2)
    x, count = pad_with(node.tensor(), [*before, 0], [*after, 0]), len(blocks)
    lengths = [n // block for n, block in zip(x.shape[1:-1], blocks, strict=True)]
    x = x.reshape(x.shape[0], *(n for pair in zip(lengths, blocks, strict=True) for n in pair), x.shape[-1])
    return x.permute(*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)).reshape(-1, *lengths, x.shape[-1])


@moving("BATCH_TO_SPACE_ND")
def _batch_to_space(node: Node) -> Tensor:
    x, blocks, crops = node.tensor(), node.numbers(1), _paddings(node, 2)
    count, lengths = len(blocks), [n * block for n, block in zip(x.shape[1:-1], blocks, strict=True)]
    order = [count, *(n for axis in range(count) for n in (count + 1 + axis, axis)), 2 * count + 1]
    x = x.reshape(*blocks, -1, *x.shape[1:]).permute(order).reshape(-1, *lengths, x.shape[-1])
    for axis, (length, first, last) in enumerate(zip(lengths, *crops, strict=True), 1):
        x = _sliced(x, axis, length, slice(first, length - last))
    return x


def _new_size(node: Node) -> list[int]:
    size = node.numbers(1)
    if len(size) != 2 or min(size) < 1 or math.prod(size) > MAX_ELEMENTS:
        raise ModelError(f"it cannot resize an image to {size[:8]}")
    return size


@moving("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest(node: Node) -> Tensor:
    """LiteRT finds each source pixel in float32."""
    x, is_aligned = node.tensor(), bool(node["AlignCorners"])
    for axis, wanted in enumerate(_new_size(node), 1):
        length, ends = node.shape()[axis], int(is_aligned and wanted > 1)
        centres = np.arange(wanted, dtype=np.float32) + np.float32(0.5 * node["HalfPixelCenters"])
        places = centres * (np.float32(length - ends) / np.float32(wanted - ends))
        nearest = np.floor(places.astype(np.float64) + 0.5 * is_aligned).clip(0, length - 1)
        x = x.index_select(axis, torch.tensor(nearest.astype(np.int64)))
    return x


@moving("RESIZE_BILINEAR")
def _resize_bilinear(node: Node) -> Tensor:
    settings = _new_size(node), bool(node["AlignCorners"]), bool(node["HalfPixelCenters"])
    y = resize_bilinear(channels_first(node.tensor()), *settings)
    return channels_last(Grid.of(node.info()).nearest(y) if node.info().is_quantized else y)

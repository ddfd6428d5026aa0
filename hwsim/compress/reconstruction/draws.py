"""What one step of learning sees of a block's cached inputs: windows of feature maps, rows, or a whole batch."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hwsim.compress.differentiable import run_nodes
from hwsim.compress.reconstruction.blocks import Block
from hwsim.compress.reconstruction.cache import Pair
from hwsim.frontend.network import Network
from hwsim.frontend.operators import AFFINE, CLAMPS, CONVOLUTIONS, FUNCTIONS, arguments, kind, shape_of

_ELEMENTWISE = AFFINE | CLAMPS | FUNCTIONS | {"pow"}
_SLIDING = CONVOLUTIONS | {"max_pool2d", "avg_pool2d"}
_WINDOW_POSITIONS = 100
_BATCHES_A_DRAW = 8


def drawer(
    network: Network, block: Block, pairs: list[Pair], positions: int, random: np.random.Generator
) -> Callable[[], Pair]:
    """A draw gives about this many positions of the block's result, unless those depend on each other."""
    axes = _free_axes(network, block)
    if axes is None:
        return lambda: pairs[random.integers(len(pairs))]
    [source], by_shape = block.inputs, defaultdict(list)
    for pair in pairs:
        both = [x if axes else x.reshape(-1, x.shape[-1]) for x in (pair.exact[source], pair.rounded[source])]
        by_shape[both[0].shape[1:]].append(both)
    pools = [_Pool(tensors, *_window(network, block, tensors[0][0])) for tensors in by_shape.values()]
    return partial(_from_pools, source, pools, positions, random)


def in_fast_layout(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)


@dataclass(frozen=True)
class _Pool:
    """Batches whose samples have one shape. A row counts as a sample with no spatial axes."""

    batches: list[list[Tensor]]
    sides: list[int]
    strides: list[int]
    positions: int
    """Of the result, for one window."""

    @property
    def sizes(self) -> list[int]:
        return [len(exact) for exact, _ in self.batches]

    def draw(self, positions: int, random: np.random.Generator) -> list[Tensor]:
        count, cuts = math.ceil(positions / self.positions), []
        for part in np.array_split(np.arange(count), min(count, _BATCHES_A_DRAW)):
            both = self.batches[_weighted(self.sizes, random)]
            samples, window = torch.from_numpy(random.integers(len(both[0]), size=len(part))), [slice(None)] * 2
            for length, side, stride in zip(both[0].shape[2:], self.sides, self.strides, strict=True):
                first = stride * int(random.integers((length - side) // stride + 1))
                window.append(slice(first, first + side))
            cuts.append([x[tuple(window)][samples] for x in both])
        return [in_fast_layout(torch.cat(parts)) for parts in zip(*cuts, strict=True)]


def _from_pools(source: Node, pools: list[_Pool], positions: int, random: np.random.Generator) -> Pair:
    exact, rounded = pools[_weighted([sum(pool.sizes) for pool in pools], random)].draw(positions, random)
    return Pair({source: exact}, {source: rounded})


def _weighted(sizes: list[int], random: np.random.Generator) -> int:
    return int(np.searchsorted(np.cumsum(sizes), random.integers(sum(sizes)), "right"))


def _free_axes(network: Network, block: Block) -> int | None:
    """How many spatial axes the block slides along; 0 if it takes each row alone, and None if it does neither."""
    if len(block.inputs) != 1 or len(block.outputs) != 1:
        return None
    axes, rank = len(shape_of(block.layers[0].all_input_nodes[1])) - 2, len(shape_of(block.inputs[0]))

    def is_local(node: Node) -> bool:
        if kind(node) in _ELEMENTWISE:
            shapes = (np.shape(network.constants[x]) for x in node.all_input_nodes if x in network.constants)
            if axes:  # A constant may differ only from channel to channel.
                return all(math.prod(shape[-axes:]) == math.prod(shape[: -axes - 1]) == 1 for shape in shapes)
            return all(math.prod(shape[:-1]) == 1 for shape in shapes)
        if axes:
            return kind(node) in _SLIDING and (node in block.layers or kind(node) not in CONVOLUTIONS)
        if kind(node) == "layer_norm":
            return len(arguments(node)["normalized_shape"]) == 1
        return kind(node) == "linear" and node in block.layers

    def keeps_rank(node: Node) -> bool:
        return len(shape_of(node)) == rank

    is_batch = rank == axes + 2 or not axes
    return axes if is_batch and all(is_local(node) and keeps_rank(node) for node in block.nodes) else None


def _window(network: Network, block: Block, x: Tensor) -> tuple[list[int], list[int], int]:
    """Each whole stride that is cut from the input takes one position from the result, on every path alike."""
    if not (axes := x.ndim - 2):
        return [], [], 1
    values = network.constants | {block.inputs[0]: x[:1]}
    run_nodes(block.nodes, values, {}, {})
    whole, (strides, reach) = np.array(values[block.outputs[0]].shape[2:]), _stride_and_reach(block, axes)
    # Wide or dilated filters get wider windows, or their outer taps would see only padding.
    kept = np.minimum(whole, np.maximum(round(_WINDOW_POSITIONS ** (1 / axes)), 2 * reach // strides))
    return (x.shape[2:] - strides * (whole - kept)).tolist(), strides.tolist(), int(kept.prod())


def _stride_and_reach(block: Block, axes: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the block's result, in positions of its input."""
    found = {block.inputs[0]: (np.ones(axes, int), np.zeros(axes, int))}
    for node in block.nodes:
        stride, reach = np.max([found[x] for x in node.all_input_nodes if x in found], axis=0)
        if kind(node) in _SLIDING:
            given = arguments(node)
            size = np.array(given.get("kernel_size") or shape_of(given["weight"])[2:])
            reach = reach + stride * (size - 1) * given.get("dilation", 1)
            stride = stride * (given["stride"] or size)
        found[node] = stride, reach
    return found[block.outputs[0]]

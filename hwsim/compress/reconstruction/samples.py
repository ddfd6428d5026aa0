"""The calibration data as it reaches each block, and the windows, rows or batches that a learning step draws."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.compress.reconstruction.blocks import Block
from hwsim.frontend.calls import to_torch
from hwsim.frontend.network import Change, Network, run_nodes
from hwsim.frontend.operators import AFFINE, CLAMPS, CONVOLUTIONS, FUNCTIONS, arguments, kind, shape_of

Changes = Mapping[tuple[Node, Node], Change]
_ELEMENTWISE = AFFINE | CLAMPS | FUNCTIONS | {"pow"}
_SLIDING = CONVOLUTIONS | {"max_pool2d", "avg_pool2d"}
_WINDOW_POSITIONS = 100
_BATCHES_A_DRAW = 8


@dataclass(frozen=True)
class BatchPair:
    """One batch's values in both networks."""

    exact: dict[Node, Any]
    rounded: dict[Node, Any]

    @property
    def bytes(self) -> int:
        tensors = {id(x): x for x in (*self.exact.values(), *self.rounded.values()) if isinstance(x, Tensor)}
        return sum(x.nbytes for x in tensors.values())


class ActivationCache:
    """The batches' activations, advanced block by block. A batch that found no room starts again from its inputs."""

    def __init__(self, network: Network, batches: Sequence[list[Array]], most_bytes: float) -> None:
        self._network, self._batches, self._most_bytes = network, batches, most_bytes
        self._nodes = list(network.graph.nodes)
        self._last_user = {used: node for node in self._nodes for used in node.all_input_nodes}
        self._place, self._pairs = 0, list[BatchPair]()

    def before(self, node: Node, changes: Changes) -> list[BatchPair]:
        """The live tensors at this node, for as many batches as fit. They are valid until the next call."""
        place, room = self._nodes.index(node), self._most_bytes
        earlier, self._pairs = self._pairs, []
        for batch in self._batches:
            pair, first = (earlier.pop(0), self._place) if earlier else (self._entering(batch), 0)
            self._advance(pair.exact, self._nodes[first:place], {})
            self._advance(pair.rounded, self._nodes[first:place], changes)
            if (room := room - pair.bytes) < 0:
                break
            self._pairs.append(pair)
            while sum(x.bytes for x in earlier) > room:
                earlier.pop()
        self._place = place
        return self._pairs

    def _entering(self, batch: list[Array]) -> BatchPair:
        values = dict(zip(self._network.inputs, map(to_torch, batch), strict=True))
        return BatchPair(values, dict(values))

    @torch.no_grad()
    def _advance(self, values: dict[Node, Any], nodes: list[Node], changes: Changes) -> None:
        constants = self._network.constants
        for node in nodes:
            if node.op == "call_function" and node not in constants:
                known = {x: constants[x] if x in constants else values[x] for x in node.all_input_nodes}
                run_nodes([node], known, changes, {})
                values[node] = known[node]
                for used in known:
                    if self._last_user.get(used, node) is node:
                        values.pop(used, None)


def drawer(
    network: Network, block: Block, pairs: list[BatchPair], positions: int, random: np.random.Generator
) -> Callable[[], BatchPair]:
    """A draw gives about this many positions of the block's result, unless those depend on each other."""
    axes = _free_axes(network, block)
    if axes is None:
        return lambda: pairs[random.integers(len(pairs))]
    [source], by_shape = block.inputs, defaultdict(list)
    for pair in pairs:
        both = [x if axes else x.reshape(-1, x.shape[-1]) for x in (pair.exact[source], pair.rounded[source])]
        by_shape[both[0].shape[1:]].append(both)
    pools = [_Pool(tensors, *_window(network, block, tensors[0][0])) for tensors in by_shape.values()]

    def draw() -> BatchPair:
        exact, rounded = pools[_weighted([sum(pool.sizes) for pool in pools], random)].draw(positions, random)
        return BatchPair({source: exact}, {source: rounded})

    return draw


def in_fast_layout(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)


@dataclass(frozen=True)
class _Pool:
    """Batches whose samples have one shape. A row counts as a sample with no spatial axes."""

    batches: list[list[Tensor]]
    sides: list[int]
    strides: list[int]
    positions: int
    """The number of output positions in one window."""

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

    is_batch = rank == axes + 2 or not axes
    return axes if is_batch and all(is_local(node) and len(shape_of(node)) == rank for node in block.nodes) else None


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
    """The stride and the receptive field of the block's result, in positions of its input."""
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

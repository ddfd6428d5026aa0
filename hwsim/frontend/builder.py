"""A program under construction: the value that each tensor of the network has become, and its quantization."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node as FxNode
from torch.fx.node import map_aggregate

from hwsim.arith.arrays import Array
from hwsim.arith.mapped import mapped_copy
from hwsim.engine.backend import backend_named
from hwsim.engine.quant_params import QuantParams
from hwsim.errors import DataError, ModelError
from hwsim.formats import IntegerFormat, QTensor
from hwsim.formats.scaling import Calibration
from hwsim.formats.spans import is_cast
from hwsim.frontend import imported
from hwsim.frontend import operators as ops
from hwsim.frontend.calibration import Distribution, Ranges
from hwsim.frontend.experts import expert_regions
from hwsim.frontend.integers.plan import NonlinearPlan
from hwsim.frontend.network import Names, Network, joined, layers_sharing_weights, loop_regions, weights_of
from hwsim.frontend.operators import arguments, clamp_bounds, consumers, is_float, kind, only_consumer
from hwsim.graph.program import Node, Place, Ref
from hwsim.spec import Spec
from hwsim.spec.sections import Inputs, Tensors, ZeroPoints

_LARGE_MODEL_BYTES = 1 << 31


@dataclass(frozen=True)
class Value:
    ref: Ref
    grid: QuantParams | None = None
    """The scale, zero point and range of a tensor of codes. None for any other value."""
    is_imported: bool = False
    """Whether its scale and zero point came with the model, and must be kept."""
    has_mask: bool = False
    """Whether it holds attention's scores, in which the format's lowest code stands for −∞."""


class OperandRounding(NamedTuple):
    """How an activation is quantized on its way to a layer."""

    port: Inputs
    block_size: int | None = None
    tensor_scale: float | None = None


def chain(node: FxNode) -> Iterator[FxNode]:
    """A node, and those after it that only reshape, clamp or max-pool it and so can share its grid."""
    follower: FxNode | None = node
    while follower is not None:
        yield follower
        follower = only_consumer(follower)
        if follower is not None and kind(follower) not in {*ops.RESHAPES, "max_pool2d"} and not clamp_bounds(follower):
            return


def tensors_to_calibrate(network: Network, plan: NonlinearPlan) -> set[FxNode]:
    """Every tensor that may need a grid of its own."""
    watched = plan.tensors | {[*chain(node)][-1] for node in plan.tensors}
    for node in network.graph.nodes:
        if kind(node) in ops.PRODUCTS | ops.AFFINE | ops.AVERAGES | {"cat", "carried"}:
            watched.add([*chain(node)][-1])
        if kind(node) in ops.PRODUCTS:
            watched.update(node.all_input_nodes)
    return {node for node in watched if is_float(node) and node not in network.constants}


class Builder:
    def __init__(self, network: Network, plan: NonlinearPlan, seen: Ranges | None) -> None:
        self.network, self.plan, self.spec, self.seen, self.names = network, plan, plan.spec, seen, Names(network)
        self.is_imported = imported.is_quantized(network)
        self.values = {node: Value(Ref(index)) for index, node in enumerate(network.inputs)}
        self.nodes: list[Node] = []
        self.is_calibrated = False
        self.notes: list[str] = []
        self.origins: dict[str, FxNode] = {}
        """For each layer, and each choice of an expert's rows, the node that computes the same in float."""
        self.operands: dict[Any, tuple[Ref, float | None]] = {}
        """Activations that are already encoded, for other layers that take them in the same way."""
        self.scales: dict[tuple[FxNode, Tensors], tuple[float, int]] = {}
        self.written: dict[FxNode, Tensors] = {}
        """The tensors that an integer operation puts on a calibrated grid."""
        self.input_scales: dict[FxNode, float | None] = {}
        """The static scale of each layer's input."""
        self.read: dict[tuple[FxNode, FxNode], OperandRounding] = {}
        self.cached: dict[tuple[FxNode, FxNode], OperandRounding] = {}
        """How each (layer, operand) is quantized: for the KV cache first, and then for the array (`read`)."""
        self._converted: dict[tuple[FxNode, Any], Value] = {}
        self._types: dict[str, str] = {}
        self.uses = self._shared_weights()
        """For each layer whose stored weights are shared, all the layers that use them, in order."""
        self.is_large = sum(getattr(x, "nbytes", 0) for x in network.constants.values()) >= _LARGE_MODEL_BYTES
        """Whether the program keeps its weights and tables in temporary files."""
        self.stored_weights: dict[FxNode, QTensor] = {}
        """The quantized weights, by the layer that uses them first."""
        self.experts, self.loops = expert_regions(network), loop_regions(network.graph.nodes)
        """For each node in a region, the node that opens it."""
        self._pools = joined(self._tensors_with_one_scale())

    def _shared_weights(self) -> dict[FxNode, list[FxNode]]:
        """Layers that quantize one weight differently, or lay it out differently, each store their own."""
        groups = defaultdict[Any, list[FxNode]](list)
        for number, layers in enumerate(layers_sharing_weights(self.network)):
            for layer in layers:
                spec, is_left = self.layer_spec(layer), layer.args[0] in self.network.constants
                layout = self.layer_kind(layer), kind(layer) in ops.MATMULS, is_left, arguments(layer).get("groups", 1)
                groups[number, layout, spec.weights, spec.inputs, spec.array.compute].append(layer)
        return {layer: layers for layers in groups.values() if len(layers) > 1 for layer in layers}

    def _tensors_with_one_scale(self) -> Iterator[list[FxNode]]:
        """The inputs of the layers that share a weight, and their results, as in hardware that runs one layer again."""
        for first, layers in self.uses.items():
            if first is layers[0]:
                yield [self._input_of(layer) for layer in layers]
                yield [[*chain(layer)][-1] for layer in layers]

    def _input_of(self, layer: FxNode) -> FxNode:
        return next(x for x in layer.all_input_nodes if x is not weights_of(self.network, layer))

    def named(self, node: FxNode, label: str, kind: str = "") -> tuple[str, Spec]:
        """The name of an operation off the array, and the spec after the rules that match it."""
        name = self.names.within(node, label)
        return name, self.spec.for_layer(name, kind)

    def scale_owner(self, node: FxNode) -> FxNode:
        """The tensor under which this one's scale is kept in `scales`."""
        return self._pools.get(node, (node,))[0]

    def emit(self, op: str, name: str, place: Place, *args: Any) -> Ref:
        """Append an operation to the program. Off the array, its name ends in what it does."""
        unique, label = (name, op) if place is Place.ARRAY else (self.names.unique(name), name.rpartition(".")[2])
        self.nodes.append(Node(op, unique, place, label, args, self._types.get(name, "") * (place is Place.ARRAY)))
        return Ref(len(self.network.inputs) + len(self.nodes) - 1)

    def grid_of(self, node: Any) -> QuantParams | None:
        return self.values[node].grid if isinstance(node, FxNode) and node in self.values else None

    def plain(self, argument: Any) -> Any:
        """An argument for an operation that does not take codes."""
        return _plain_containers(map_aggregate(argument, self._plain_leaf))

    def _plain_leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, FxNode):
            return leaf
        if leaf in self.network.constants:
            value = self.network.constants[leaf]
            if not isinstance(value, torch.Tensor):
                return value
            array = (value.float() if value.is_floating_point() else value).numpy()
            return mapped_copy(array) if self.is_large else np.array(array)  # A copy: the model may train on.
        if self.values[leaf].grid is None:
            return self.values[leaf].ref
        if (leaf, None) not in self._converted:
            name = self.names.within(leaf, "dequantize")
            self._converted[leaf, None] = Value(self.emit("dequantize", name, Place.CONVERSION, self.values[leaf].ref))
        return self._converted[leaf, None].ref

    def on_grid(self, node: FxNode, grid: QuantParams, name: str) -> Value:
        """A tensor as codes on the grid: quantized if it is float, rescaled if it lies on another."""
        own = self.grid_of(node)
        if own == grid:
            return self.values[node]
        if (node, grid) not in self._converted:
            ref: Any
            if own is None and node in self.network.constants and self.plan.is_used:
                ref = self.constant(self.plain(node), grid)
            elif own is None:
                is_known_ahead = self.plan.is_used and node not in self.plan.from_input
                place = Place.LAYOUT if is_known_ahead else Place.CONVERSION
                ref = self.emit("quantize", f"{name}.quantize", place, self.plain(node), grid)
            else:
                terms = [self.values[node].ref]
                ref = self.emit("weighted_sum", f"{name}.rescale", Place.INTEGER, terms, [1.0], 0.0, grid)
            self._converted[node, grid] = Value(ref, grid)
        return self._converted[node, grid]

    @staticmethod
    def constant(values: Array, grid: QuantParams) -> QTensor:
        return grid.tensor(backend_named("vector").quantize(values.astype(np.float32, copy=False), grid)[0])

    def layer_kind(self, node: FxNode) -> str:
        if kind(node) in ops.CONVOLUTIONS:
            return "conv"
        return "linear" if any(x in self.network.constants for x in node.args[:2]) else "matmul"

    def layer_spec(self, node: FxNode) -> Spec:
        name = self.names.layers[node]
        if name not in self._types:
            self._types[name] = imported.layer_types(self.network, node)
        return self.spec.for_layer(name, self.layer_kind(node) + self._types[name])

    def calibrated(self, node: FxNode, tensors: Tensors, name: str) -> QuantParams:
        assert isinstance(tensors.number_format, IntegerFormat)
        grid = QuantParams.whole(tensors.number_format, *self.scaling(node, tensors, name))
        return self.checked(grid, self.spec, name)

    def scaling(self, node: FxNode, tensors: Tensors, name: str) -> tuple[float, int]:
        """A static scale and zero point: those that a method chose, or else calibration's."""
        node = self.scale_owner(node)
        if (node, tensors) not in self.scales:
            chosen = self.network.chosen_scales.get((node, tensors))
            self.is_calibrated |= chosen is not None
            if not isinstance(tensors.number_format, IntegerFormat) and is_cast(tensors.number_format):
                chosen = 1.0, 0
            self.scales[node, tensors] = chosen or self.distribution(node, name).scaling(tensors)
        return self.scales[node, tensors]

    def distribution(self, node: FxNode, name: str) -> Distribution:
        if node in self.network.constants:
            return self._distribution_of_constant(node, name)
        if self.seen is None:
            raise ModelError(
                f"{name} has no scale of its own in this model, so it needs calibration data: "
                "pass calibration= (--calibration on the command line)"
            )
        parts = [self.seen[x] for x in self._pools.get(node, (node,))]
        if not np.isfinite([(part.low, part.high) for part in parts]).all():
            raise DataError(f"{name} meets NaN or infinity on the calibration data")
        self.is_calibrated = True
        return Distribution.pooled(parts)

    def _distribution_of_constant(self, node: FxNode, name: str) -> Distribution:
        values, seen = self.plain(node), Distribution()
        if not np.isfinite(values).all():
            raise ModelError(f"{name} is a constant that is not finite, which no integer can hold")
        seen.add(values)
        return seen

    @staticmethod
    def checked(grid: QuantParams, spec: Spec, name: str) -> QuantParams:
        if grid.zero_point and spec.zero_points is ZeroPoints.UNSUPPORTED:
            raise ModelError(f"{name} needs a zero point in {grid.format}, but zero_points is unsupported")
        return grid

    def output_grid(self, node: FxNode, spec: Spec, name: str) -> QuantParams | None:
        """The quantization of an integer operation's result, with the clamps that follow it. None if it is float."""
        followers = [*chain(node)]
        grid = self._imported_grid(followers[-1]) if self.is_imported else self._chosen_grid(followers[-1], spec, name)
        for bounds in filter(None, map(clamp_bounds, followers[1:])):
            grid = grid and grid.clamped(*bounds)
        return grid

    def _imported_grid(self, end: FxNode) -> QuantParams | None:
        grids = {imported.static_grid(self.network, user, self.spec.inputs.number_format) for user in consumers(end)}
        return grids.pop() if len(grids) == 1 and None not in grids else imported.fine_grid(self.network, end)

    def only_port(self, end: FxNode) -> Inputs | None:
        """The input settings of the layers that read this tensor, if they agree and nothing else reads it."""
        ports = {self.layer_spec(user).inputs if kind(user) in ops.PRODUCTS else None for user in consumers(end)}
        return ports.pop() if len(ports) == 1 else None

    def _chosen_grid(self, end: FxNode, spec: Spec, name: str) -> QuantParams | None:
        users, port, outputs = consumers(end), self.only_port(end), spec.outputs
        if port is not None and not isinstance(port.number_format, IntegerFormat):
            return None
        if port is not None and not port.dynamic:
            self.written[end] = port
            return self.calibrated(end, port, name)
        if not isinstance(outputs.number_format, IntegerFormat):
            return None
        if any(user.op == "output" or kind(user) == "top_indices" for user in users):  # Clipping would tie the largest.
            outputs = outputs.model_copy(update={"calibration": Calibration.MINMAX})
        self.written[end] = outputs
        return self.calibrated(end, outputs, name)

    def operand(self, node: FxNode, spec: Spec, name: str) -> Value:
        """An activation as codes with a static scale in the layer's `inputs.format`."""
        value, port = self.values[node], spec.inputs
        grid, fmt = value.grid, imported.integer_format(port, f"layer {name}", "inputs")
        if grid is not None and value.is_imported:
            fitted = imported.refitted(grid, fmt)
            if fitted is None:
                raise ModelError(f"layer {name} takes codes from {grid.low} to {grid.high}, but inputs.format is {fmt}")
            self.checked(fitted, spec, f"layer {name}")
            if fitted == grid:
                return value
            return Value(self.emit("relabel", name, Place.LAYOUT, value.ref, fitted), fitted)
        is_in_format = grid is not None and grid.format == fmt and (port.headroom == 1 or self.only_port(node) == port)
        if grid is not None and is_in_format and self._has_pooled_scale(node, grid, port, name):
            middle = 0 if fmt.signed else 1 << (fmt.bits - 1)
            has_allowed_zero = not port.symmetric or grid.zero_point in (0, middle)
            if has_allowed_zero and (not port.power_of_two or math.frexp(grid.scale)[0] == 0.5):
                self.checked(grid, spec, f"layer {name}")
                return value
        chosen = self.calibrated(node, port, f"the input of layer {name}")
        return self.on_grid(node, self.checked(chosen, spec, f"layer {name}"), name)

    def _has_pooled_scale(self, node: FxNode, grid: QuantParams, port: Inputs, name: str) -> bool:
        """Whether the other uses of a shared weight get the same scale. Slices of one tensor do."""
        if len({_before_moves(x) for x in self._pools.get(node, (node,))}) == 1:
            return True
        return (grid.scale, grid.zero_point) == self.scaling(node, port, f"the input of layer {name}")


def _before_moves(node: FxNode) -> FxNode:
    while kind(node) in ops.MOVE_NAMES and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _plain_containers(x: Any) -> Any:
    """torch.fx has lists of its own."""
    return [_plain_containers(item) for item in x] if isinstance(x, list | tuple) else x

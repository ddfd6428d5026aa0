"""The tensors of a network that get quantized, and how the accelerator takes each."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np
from torch.fx import Node

from hwsim.arith.arrays import Array
from hwsim.formats import BlockFormat, Format, QTensor
from hwsim.formats.qtensor import along_axis
from hwsim.formats.quantize import apply_scales, choose_ranges, quantize_blocks
from hwsim.formats.scaling import Calibration, float32_scale
from hwsim.formats.spans import element_of, is_cast
from hwsim.frontend.builder import Builder, OperandRounding
from hwsim.frontend.network import Network
from hwsim.frontend.operators import CONVOLUTIONS, arguments, kind, shape_of
from hwsim.frontend.roles import Role, role_of
from hwsim.frontend.weights import in_torch_layout, quantize_weights
from hwsim.spec import Spec
from hwsim.spec.sections import Granularity, Inputs, Tensors

WIDEST_LEARNED = 8
"""Results of more bits, such as the residual stream, keep the range that calibration gave them."""


@dataclass(frozen=True, eq=False)
class Slot:
    """An activation with one static scale. The hardware rounds it, so only that scale can be chosen."""

    name: str
    node: Node
    settings: Tensors
    start: QTensor = field(repr=False)
    """A tensor with the scales and zero points that compiling alone would give."""

    @property
    def format(self) -> Format:
        return self.settings.number_format

    @property
    def has_free_scale(self) -> bool:
        """A block format's scales follow its own rule, and a cast has none."""
        return not isinstance(self.format, BlockFormat) and not is_cast(self.format)

    def usable(self, scale: Array) -> Array:
        """The nearest scale that the spec allows."""
        return np.asarray(np.exp2(np.rint(np.log2(scale)))) if self.settings.power_of_two else float32_scale(scale)

    def nearest(self, x: Array, scale: Array | None = None) -> QTensor:
        """x's nearest codes under these scales, which have the shape of the start's; else under the spec's own."""
        start = self.start
        scale = start.scale if scale is None else self.usable(scale) if self.has_free_scale else scale
        stored = apply_scales(x, element_of(self.format), scale, start.zero_point, start.block).stored
        return QTensor.from_storage(stored, self.format, scale, start.zero_point, start.block, start.tensor_scale)


@dataclass(frozen=True, eq=False)
class DynamicSlot(Slot):
    """An activation that brings its own scales on each call."""

    settings: Inputs
    axis: int
    """The axis that is summed, counted from the end. A 2-D convolution's is below −2."""
    block_size: int | None = None

    @property
    def has_free_scale(self) -> bool:
        return False

    def nearest(self, x: Array, scale: Array | None = None) -> QTensor:
        port, axis = self.settings, max(self.axis, -x.ndim)
        if self.block_size or (port.granularity is Granularity.TOKEN and self.axis >= -2):
            block = along_axis(x.shape, axis, self.block_size or x.shape[axis])
        else:
            block = (1, *x.shape[1:]) if x.ndim > 1 else x.shape
        if isinstance(self.format, BlockFormat):
            return quantize_blocks(x, self.format, block, None if port.dynamic else self.start.tensor_scale)
        rule = replace(port.rule, calibration=Calibration.MINMAX)
        return apply_scales(x, self.format, *rule.for_range(*choose_ranges(x, rule, block)), block)


@dataclass(frozen=True, eq=False)
class WeightSlot(Slot):
    """A layer's weights in torch's layout, after BatchNorm has been folded in. `node` is the layer."""

    network: Network = field(repr=False)
    spec: Spec = field(repr=False)
    input_scale: float | None
    input_zero_point: int | None
    """These two are None where they change from call to call."""
    is_chosen: bool = False
    """An earlier method chose the start, whose scales then stay."""
    later_uses: tuple["WeightSlot", ...] = field(default=(), repr=False)
    """The other layers that use these weights, each with its own input and bias."""

    @property
    def uses(self) -> tuple["WeightSlot", ...]:
        return (self, *self.later_uses)

    @property
    def weights(self) -> Array:
        return np.asarray(self.network.constants[self.node.all_input_nodes[1]].numpy())

    @property
    def bias(self) -> Array | None:
        bias = arguments(self.node)["bias"]
        return None if bias is None else np.asarray(self.network.constants[bias].numpy())

    def nearest(self, x: Array, scale: Array | None = None) -> QTensor:
        if scale is not None or self.is_chosen:
            return super().nearest(x, scale)
        biases, per_input = [np.abs(bias) for use in self.uses if (bias := use.bias) is not None], None
        if biases and self.input_scale is not None:
            per_input = reduce(np.maximum, biases).reshape(-1, *(1,) * (x.ndim - 1)) / self.input_scale
        return quantize_weights(x, tuple(range(1 - x.ndim, 0)), self.spec, per_input)[0]

    def recalibrated(self, calibration: Calibration) -> QTensor:
        return replace(self, spec=self.spec.updated({"weights.calibration": calibration})).nearest(self.weights)


@dataclass(frozen=True)
class Slots:
    weights: dict[Node, WeightSlot]
    """One for each stored tensor, under the first layer that uses it."""
    written: dict[Node, Slot]
    """Tensors that are quantized as they are made, so that all their readers get the codes."""
    read: dict[tuple[Node, Node], Slot]
    """By (layer, operand): what is quantized on its way into the array. Layers may share a slot."""
    cached: dict[tuple[Node, Node], Slot]
    """By (layer, operand): the tensors that are first rounded to a KV cache's format."""
    static: list[Slot]
    """Every activation that has a static scale."""

    @property
    def by_use(self) -> dict[Node, WeightSlot]:
        """The slot of every layer's weights. Layers that share weights have the same one."""
        return {use.node: slot for slot in self.weights.values() for use in slot.uses}

    def of_input(self, layer: Node) -> Slot | None:
        """The slot whose scale the layer's input has, or a constant multiple of it."""
        x = layer.all_input_nodes[0]
        if (layer, x) in self.read:
            return self.read[layer, x]
        while x not in self.written and (sources := [one for one in x.all_input_nodes if one.op != "placeholder"]):
            x = sources[0]
        return self.written.get(x)


def has_plain_weights(network: Network, layer: Node) -> bool:
    """Whether it is a convolution or a linear layer whose weights did not come quantized."""
    x, weights = layer.args[:2]
    is_ordinary = kind(layer) in CONVOLUTIONS or (kind(layer) == "linear" and len(shape_of(weights)) == 2)  # type: ignore[arg-type]
    return is_ordinary and x not in network.constants and weights in network.constants and weights not in network.codes


def _summed_axis(layer: Node, x: Node) -> int:
    if kind(layer) in CONVOLUTIONS:
        return -3 if len(shape_of(layer)) > 3 else -2
    return -1 if x is layer.args[0] or kind(layer) == "linear" else -2


def find_slots(builder: Builder) -> Slots:
    """Collect the slots from a builder that has lowered the network."""
    network, static = builder.network, {}
    for (node, settings), (scale, zero) in builder.scales.items():
        start = QTensor.from_storage(np.zeros(0, np.int8), settings.number_format, scale, zero)
        static[node, settings] = Slot(builder.names.within(node, kind(node) or "input"), node, settings, start)
    written = {
        node: static[builder.scale_owner(node), settings]
        for node, settings in builder.written.items()
        if builder.grid_of(node) is not None
    }
    slots = Slots({}, written, {}, {}, list(static.values()))

    def slot_of(layer: Node, x: Node, rounded: OperandRounding, axis: int) -> Slot | None:
        port = rounded.port
        if not (port.dynamic or rounded.block_size):
            slot = static.get((builder.scale_owner(x), port))
            return None if slot is written.get(x) else slot
        start = QTensor.from_storage(np.zeros(0, np.int8), port.number_format, 1.0, 0, None, rounded.tensor_scale or 1)
        return DynamicSlot(f"{builder.names.layers[layer]}.input", x, port, start, axis, rounded.block_size)

    for (layer, x), rounded in builder.read.items():
        if slot := slot_of(layer, x, rounded, _summed_axis(layer, x)):
            slots.read[layer, x] = slot
    for (layer, x), rounded in builder.cached.items():
        if slot := slot_of(layer, x, rounded, -2 if role_of(layer) in (Role.SCORES, Role.CROSS_SCORES) else -1):
            slots.cached[layer, x] = slot
    by_first_use = defaultdict[str, list[WeightSlot]](list)
    for step in (step for step in builder.nodes if step.op == "layer"):
        layer = builder.origins[step.name]
        spec = builder.layer_spec(layer)
        if has_plain_weights(network, layer):
            start = in_torch_layout(step.args[1], len(shape_of(layer.all_input_nodes[1])))
            inputs = builder.input_scales[layer], step.args[2].zero_points[0], layer in network.chosen_weights
            use = WeightSlot(step.name, layer, spec.weights, start, network, spec, *inputs)
            by_first_use[step.args[2].weights_of or step.name].append(use)
    for first, *later in by_first_use.values():
        slots.weights[first.node] = replace(first, later_uses=tuple(later))
    return slots
